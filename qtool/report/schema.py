"""The report. Its JSON schema, docs/report.schema.json, is generated from these classes."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Literal

from pydantic import JsonValue

from qtool.evaluation.metadata import Interface
from qtool.evaluation.results import (
    SCHEMA_VERSION,
    Baseline,
    GateResult,
    LayerCost,
    Measurements,
    Section,
    Treatment,
)


class PlannedLayer(Section):
    name: str
    op_type: str
    treatment: Treatment
    reason: str = ""
    macs: int | None = None
    """Multiply-accumulates for one sample."""
    weights: int | None = None
    output_sqnr_db: float | None = None
    """Of the worst output with only this layer quantized, as predicted from the calibration."""
    local_sqnr_db: float | None = None
    """Of this layer's output, given float inputs."""


class TensorRange(Section):
    """What calibration saw of an activation, and the part of it that 8 bits cover."""

    tensor: str
    min: float
    max: float
    clip_low: float
    clip_high: float
    histogram: list[int] = []
    """Counts in equal bins from `min` to `max`."""


class CalibrationInfo(Section):
    samples: int
    sha256: str | None = None


class MovedLayer(Section):
    name: str
    before: Treatment
    after: Treatment


class Budget(Section):
    """The search for the cheapest model that meets `--max-drop`, `--min-sqnr` or else 20 dB."""

    target: str
    met: bool
    moved: list[MovedLayer] = []
    samples_searched: int
    samples_reported: int


class Quantization(Section):
    """How the model was made. `eval` knows only what the file's metadata holds."""

    options: dict[str, JsonValue] = {}
    calibration: CalibrationInfo | None = None
    layers: list[PlannedLayer] = []
    ranges: list[TensorRange] = []
    interface: Interface | None = None
    budget: Budget | None = None

    @property
    def has_blocks(self) -> bool:
        return any(layer.treatment in ("int4_blocks", "int8_blocks") for layer in self.layers)


class Report(Measurements):
    """A quantized model against its float original. Fields may be added within a schema version."""

    schema_version: int = SCHEMA_VERSION
    command: Literal["eval", "quantize"]
    passed: bool
    """Whether every gate holds, the collapse gate included."""
    gates: list[GateResult] = []
    significant_only: bool = False
    """Whether `--confidence` was given, so that a gate fails only if its whole interval does."""
    baseline: Baseline | None = None
    quantization: Quantization | None = None
    layers: list[LayerCost] | None = None
    """From `eval --layers`, the costliest first."""
    layer_samples: int | None = None
    """How many samples `layers` was measured on."""
    next_steps: list[str] = []
    options: dict[str, JsonValue] = {}
    """The options that differ from their defaults."""
    seconds: float = 0.0
    """How long the command took."""
    versions: dict[str, str] = {}
