from pathlib import Path

import click
import pytest

from qtool.cli.options import PATH, options_from
from qtool.data.options import DataOptions
from tests.cli.probe import run_probe
from tests.data.helpers import written

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(autouse=True)
def in_a_repository(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)


def run(*args):
    seen = {}

    @click.command()
    @click.option("--data", type=PATH)
    @click.option("--report", type=PATH, multiple=True)
    @click.option("--per-channel/--per-tensor", default=True)
    @options_from(DataOptions)
    def probe(data, report, per_channel, **given):
        seen.update(
            data=data, report=report, per_channel=per_channel, data_options=DataOptions(**given)
        )

    return run_probe(probe, *args), seen


def test_version_1():
    result, seen = run("--config", FIXTURES / "version-1.toml")
    assert seen == {
        "data": FIXTURES / "photos",
        "report": (FIXTURES / "a.json", FIXTURES / "b.html"),
        "per_channel": False,
        "data_options": DataOptions(
            samples=7,
            mean=(0.5, 0.25, 1.0),
            resize=(48, 64),
            classes="cat,dog",
            loader=f"{FIXTURES / 'hooks/read.py'}:samples",
            max_length=16,
            letterbox=True,
        ),
    }
    assert "version-1.toml" in result.stderr


def test_flags_win():
    flags = ["--samples", 2, "--report", "c.md", "--per-channel"]
    _, seen = run(*flags, "--config", FIXTURES / "version-1.toml")
    assert (seen["data_options"].samples, seen["per_channel"]) == (2, True)
    assert seen["report"] == (Path("c.md"),)


def test_options_that_are_left_out_keep_their_defaults():
    assert run()[1]["data_options"] == DataOptions()


def test_the_nearest_file_in_the_repository_is_found(tmp_path, monkeypatch):
    written(tmp_path / "pyproject.toml", "\ufeff[tool.qtool]\r\ndata = 'd'\r\n")
    monkeypatch.chdir(written(tmp_path / "sub" / "pyproject.toml", "[tool.other]").parent)
    assert run()[1]["data"] == Path("../d")
    assert run("--no-config")[1]["data"] is None
    (tmp_path / ".git").rmdir()
    assert run()[1]["data"] is None
    written(tmp_path / "sub" / "qtool.toml", "data = 'e'")
    assert run()[1]["data"] == Path("e")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sampels = 3", "unknown key 'sampels'. Did you mean 'samples'"),
        ("[probe]\nreprot = 'a'", "under [probe], has the unknown key 'reprot'"),
        ("[prob]\nsamples = 3", "Did you mean 'probe'"),
        ("version = 2", "upgrade qtool"),
        ("samples = 2.5", "samples: '2.5' is not a valid integer"),
        ("samples = [1, 2]", "one value"),
        ("letterbox = 'false'", "true or false"),
        ("preset = 'imgnet'", "preset: 'imgnet' is not one of"),
        ('data = "a\\u0000"', "cannot be a path"),
        ("data = ", "not valid TOML"),
    ],
)
def test_faults_name_the_file_and_the_key(tmp_path, text, message):
    written(tmp_path / "qtool.toml", text)
    result, seen = run()
    assert (result.exit_code, seen) == (2, {})
    assert result.stderr.startswith("Error: qtool.toml")
    assert message in result.stderr
