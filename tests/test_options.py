"""One declaration gives the flag, the config key, the keyword and their checks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import click
import numpy as np
import pytest

import qtool
from qtool.cli.options import options_from
from qtool.data.options import DataOptions
from qtool.evaluation.options import EvalOptions, Gates
from qtool.kernels.registry import BACKENDS
from qtool.options import Options, alternatives, option, options_of
from tests.cli.probe import run_probe


@dataclass(frozen=True, kw_only=True)
class Brewing(Options):
    leaf: Literal["green", "black"] = option("green", "The kind of tea.")
    minutes: int = option(3, "How long.", at_least=1)
    milk: bool = option(True, "Add milk.")


def brew(*args):
    seen = {}

    @click.command()
    @options_from(Brewing)
    def probe(**given):
        Brewing(**given)
        seen.update(given)

    return run_probe(probe, *args), seen


def test_a_field_becomes_a_flag_and_a_config_key(tmp_path):
    (tmp_path / "q.toml").write_text("minutes = 3")
    assert brew("--no-config")[1] == {}
    given = brew("--config", tmp_path / "q.toml", "--leaf", "black", "--no-milk")[1]
    assert given == {"leaf": "black", "minutes": 3, "milk": False}
    assert "The kind of tea.  [default: green]" in brew("--help")[0].stdout
    refused = brew("--no-config", "--minutes", 0)[0]
    assert refused.exit_code == 2
    assert "--minutes must be at least 1, not 0" in refused.stderr


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("per_channel", "no", "--per-channel takes True or False, not 'no'"),
        ("letterbox", 1, "True or False"),
        ("samples", 2.5, "a whole number"),
        ("samples", True, "a whole number"),
        ("threads", "2", "a whole number"),
        ("threads", 0, "at least 1 and at most 1024"),
        ("percentile", "high", "a finite number"),
        ("min_sqnr", float("nan"), "a finite number"),
        ("min_sqnr", 10**400, "a finite number"),
        ("method", "entrpy", "Did you mean 'entropy'"),
        ("effort", None, "one of default, high"),
        ("exclude", [1], "text, or a list of those"),
        ("resize", (1, 2, 3), "a whole number or a pair"),
        ("std", [1, 0], "above 0"),
        ("plan", 3, "a path"),
        ("report", [None], "a path"),
        ("metric", 3, "text or a function"),
        ("max_drop", True, "--max-drop takes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_python_keywords_are_checked_before_any_work(name, value, message):
    with pytest.raises(qtool.QtoolError, match=message):
        qtool.quantize("no such model", "out.onnx", **{name: value})


def test_python_may_give_the_usual_forms():
    data = DataOptions(
        samples=np.int64(4), mean=np.float32([0.5, 1]), std=2, crop=[3, 4], columns=[1, "a"],
        classes=iter("ab"), labels="x.csv", letterbox=np.True_,
    )  # fmt: skip
    assert data == DataOptions(
        samples=4, mean=(0.5, 1.0), std=(2.0,), crop=(3, 4), columns=("1", "a"),
        classes=("a", "b"), labels=Path("x.csv"), letterbox=True,
    )  # fmt: skip
    assert DataOptions(columns="a,b").columns == ("a,b",)
    assert EvalOptions(metric=len, op_libraries="a.so").metric == (len,)
    assert Gates(max_drop={"top1": 1}).drops == Gates(max_drop="top1=1").drops
    assert Gates(max_drop=None) == Gates()


def test_the_backends_that_help_lists_are_those_that_exist():
    assert get_args(alternatives(options_of(EvalOptions)["backend"].type)[0]) == tuple(BACKENDS)
