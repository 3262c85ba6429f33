"""An earlier JSON report, to compare a new run with."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from qtool.errors import QtoolError
from qtool.evaluation.results import SCHEMA_VERSION, Measurements
from qtool.files import StrPath


class _Versioned(BaseModel):
    schema_version: int


def load_baseline(path: StrPath) -> Measurements:
    try:
        content = Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf")
        version = _Versioned.model_validate_json(content).schema_version
        if version != SCHEMA_VERSION:
            raise QtoolError(
                f"The baseline {path} has schema version {version}, and this qtool reads version "
                f"{SCHEMA_VERSION}. Write it again with `qtool eval --report`."
            )
        baseline = Measurements.model_validate_json(content)
    except OSError as error:
        raise QtoolError(
            f"Cannot read the baseline {path}: {error.strerror}. Check the path."
        ) from None
    except ValidationError as error:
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
    return baseline


def check_same_data(baseline: Measurements, path: StrPath, fingerprint: str, samples: int) -> None:
    if baseline.data.fingerprint != fingerprint:
        raise QtoolError(
            f"The baseline {path} was measured on different data ({baseline.data.samples} samples "
            f"of {baseline.data.source or 'arrays'}; now {samples}), so its drops do not compare. "
            "Use the same samples, labels and preprocessing, or write a new baseline."
        )
