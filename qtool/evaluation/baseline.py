"""An earlier JSON report, to compare a new run with."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ValidationError

from qtool.errors import QtoolError, brief
from qtool.evaluation.results import SCHEMA_VERSION, Baseline, Measurements, Scores
from qtool.files import StrPath

_FLOAT_ROUNDING = 1e-4  # of a metric's value


class _Versioned(BaseModel):
    schema_version: int


def load_baseline(path: StrPath) -> Measurements:
    try:
        content = json.loads(Path(path).read_bytes())
        version = _Versioned.model_validate(content).schema_version
        if version != SCHEMA_VERSION:
            raise QtoolError(
                f"The baseline {path} has schema version {version}, and this qtool reads version "
                f"{SCHEMA_VERSION}. Write it again with `qtool eval --report`."
            )
        baseline = Measurements.model_validate(content)
    except OSError as error:
        raise QtoolError(
            f"Cannot read the baseline {path}: {error.strerror}. Check the path."
        ) from None
    except (ValueError, RecursionError) as error:
        cause = brief(error, 100)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise QtoolError(
            f"The baseline {path} is not a JSON report of qtool ({cause}). "
            "Write one with `qtool eval --report FILE.json`."
        ) from None
    if baseline.data.measured_on == "unmeasured":
        raise QtoolError(
            f"The baseline {path} measured no accuracy. Write one with `qtool eval --report`."
        )
    if baseline.collapsed:
        raise QtoolError(
            f"The baseline {path} is the report of a collapsed model, so any model would pass it. "
            "Write a baseline for a model that you accept."
        )
    return baseline


def summary_of(path: StrPath) -> Baseline:
    earlier = load_baseline(path)
    return Baseline(path=os.fspath(path), metrics=earlier.metrics, outputs=earlier.outputs)


def float_regressions(baseline: Baseline, scores: Scores) -> Iterator[str]:
    """A baseline compares what quantization costs, so its gates do not see these."""
    for name in filter(scores.metrics.__contains__, baseline.metrics):
        before, now = baseline.metrics[name].float, scores.metrics[name]
        loss = before - now.float if now.higher_is_better else now.float - before
        if loss > _FLOAT_ROUNDING * abs(before):
            unit = "%" if now.fraction else ""
            yield (
                f"The float model itself got worse: {name} was {before * now.scale:.4g}{unit} in "
                f"the baseline, and is {now.float * now.scale:.4g}{unit}. --min-metric gates that."
            )


def check_same_data(baseline: Measurements, path: StrPath, fingerprint: str, samples: int) -> None:
    if baseline.data.fingerprint != fingerprint:
        raise QtoolError(
            f"The baseline {path} was measured on different data ({baseline.data.samples} samples "
            f"of {baseline.data.source or 'arrays'}; now {samples}), so its drops do not compare. "
            "Use the same samples, labels and preprocessing, or write a new baseline."
        )
