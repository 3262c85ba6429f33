"""What a comparison finds. Sections of the JSON report, whose schema shows these docstrings."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from qtool.quantization.formats import Treatment as Treatment

SCHEMA_VERSION = 1
SIMULATOR = "simulator"
"""The `isa` of the qnn engine where there is no device."""

Number = float  # for classes with a field named `float`, which hides the type from annotations
Interval = tuple[float, float]
AgreementKind = Literal[
    "top1", "threshold", "exact", "cosine", "detections", "overlap", "ranks", "spans", "words"
]
MeasuredOn = Literal["held_out", "calibration", "unmeasured"]


class Section(BaseModel):
    model_config = ConfigDict(
        allow_inf_nan=False,
        frozen=True,
        use_attribute_docstrings=True,
    )


class MetricResult(Section):
    """A task metric of both models. Accuracies are fractions of 1."""

    float: Number
    quantized: Number
    drop: Number
    """How much worse the quantized model is, on the metric's own scale; negative if better."""
    drop_interval: Interval | None = None
    """The paired confidence interval of the drop; null with too few samples."""
    higher_is_better: bool = True
    fraction: bool = True
    """Whether the metric is a fraction of 1, so that a drop of 0.01 is one point."""
    chance: Number | None = None
    """What guessing would score, where that is known."""

    @property
    def scale(self) -> int:
        """From the metric's own scale to that of `--max-drop`."""
        return 100 if self.fraction else 1


class OutputResult(Section):
    """How close one output stays to float. Outputs that are not floats have only `agreement`."""

    sqnr_db: float | None = None
    """Signal power over error power, within -200 and 200 dB."""
    sqnr_interval: Interval | None = None
    worst_channel_sqnr_db: float | None = None
    """Among the channels that are not always zero in the float model."""
    worst_channel_interval: Interval | None = None
    worst_channel: int | None = None
    channel_axis: int | None = None
    cosine: float | None = None
    """The mean over the samples."""
    agreement: float | None = None
    agreement_interval: Interval | None = None
    agreement_kind: AgreementKind | None = None
    broken_samples: int = 0
    """Samples where only the quantized model gave NaN or infinity, or it gave another shape."""


class ClassResult(Section):
    """A detector's average precision for one class, over the IoU thresholds of `map`."""

    name: str
    objects: int
    float: Number
    quantized: Number


class Texts(NamedTuple):
    before: str
    after: str
    label: str | None
    prompt: str | None = None
    """What both texts go on from, if that is not the whole sample."""


class Box(NamedTuple):
    corners: tuple[float, ...]
    """Four points, in the input's pixels."""
    name: str
    score: float
    is_kept: bool
    """The other model finds it too."""


class ChangedSample(Section):
    position: int
    name: str
    sqnr_db: Number | None = None
    effect: Literal["broke", "fixed", "changed"] | None = None
    """What happened to the answer; null if the sample is listed only for its low SQNR."""
    label: str | None = None
    float: str | None = None
    quantized: str | None = None
    # These tell what a sample holds, so only the HTML page shows them.
    texts: Texts | None = Field(default=None, exclude=True)
    boxes: tuple[tuple[Box, ...], tuple[Box, ...]] | None = Field(default=None, exclude=True)
    chosen: tuple[int, int] | None = Field(default=None, exclude=True)
    """The positions of the documents that each model ranks first."""


class Changes(Section):
    """Samples whose answer changed."""

    total: int | None = None
    """Null when the task has no answer to compare."""
    answers: int | None = None
    """How many were compared, where several samples make one answer."""
    broke: int = 0
    fixed: int = 0
    listed: list[ChangedSample] = []
    """The worst few."""


class Scores(Section):
    """What follows from the two models' outputs."""

    task: str | None = None
    task_output: str | None = None
    """The output that the metrics read."""
    primary_metric: str | None = None
    """The metric that a bare `--max-drop` gates."""
    confidence: float = 0.95
    """The level of every interval."""
    metrics: dict[str, MetricResult] = {}
    outputs: dict[str, OutputResult] = {}
    classes: list[ClassResult] = []
    changes: Changes = Changes()
    collapse_signs: list[str] = []
    """What shows that the quantized model has collapsed; empty if it has not."""

    @property
    def lowest_sqnr_db(self) -> float | None:
        return min(
            (o.sqnr_db for o in self.outputs.values() if o.sqnr_db is not None), default=None
        )


class ModelInfo(Section):
    path: str
    sha256: str
    """Of the model file followed by its external data files."""
    size_bytes: int


class Models(Section):
    float: ModelInfo
    quantized: ModelInfo

    @property
    def size_ratio(self) -> Number:
        return self.quantized.size_bytes / self.float.size_bytes


class DataInfo(Section):
    measured_on: MeasuredOn
    """Data counts as held out unless it is known to share samples with the calibration's."""
    samples: int = 0
    source: str | None = None
    fingerprint: str | None = None
    batch_size: int | None = None


class EngineInfo(Section):
    """What ran the quantized model. `judged_in` may name a second runtime that did worse."""

    name: str
    backend: str
    isa: str
    threads: int | None = None


class Coverage(Section):
    """Multiply-accumulates, summed over the calls that were counted."""

    int8_mac_fraction: float
    int8_macs: int
    total_macs: int
    source: Literal["engine", "plan"] = "engine"
    """Counted while qtool's engine ran the file, or taken from the plan."""


class Latency(Section):
    """Medians for one call on the first sample, with the models taking turns."""

    float_ms: float
    quantized_ms: float
    speedup: float
    """The median of the rounds' ratios."""
    speedup_interval: Interval | None = None
    float_runtime: str
    rounds: int
    onnxruntime_ms: float | None = None
    """Of the quantized model in ONNX Runtime, where `quantized_ms` is of qtool's engine."""


class NpuFallback(Section):
    name: str
    op_type: str
    reason: str


class NpuPlacement(Section):
    """What runs on Qualcomm's NPU. QuantizeLinear and DequantizeLinear count as no nodes."""

    nodes: int
    node_fraction: float
    mac_fraction: float
    """The share of the multiply-accumulates that stays on the NPU."""
    eight_bit_fraction: float
    """Of the values that are quantized in one call. The others have 16 bits."""
    fallbacks: list[NpuFallback] = []
    """The nodes that cannot run there."""
    in_float16: list[str] = []
    """The nodes that run there, but not on codes."""
    narrowed: list[str] = []
    """The products whose second factor the NPU rounds to 8 bits, though the file has 16."""
    source: Literal["rules", "library"] = "rules"
    """From qtool's rules alone, or also from loading the file in Qualcomm's library."""
    faults: list[str] = []
    """What went wrong on the simulator or the device, and not on the CPU. Each is a collapse."""


class RuntimeResult(Section):
    """How the quantized model did in one runtime."""

    sqnr_db: float | None = None
    """The lowest of any output."""
    primary_metric: float | None = None
    passed: bool
    """Whether the gates on accuracy hold there."""


class Measurements(Scores):
    models: Models
    data: DataInfo
    engine: EngineInfo
    coverage: Coverage
    npu: NpuPlacement | None = None
    """For a file of `--target qnn`, and with `--engine qnn`."""
    latency: Latency | None = None
    collapsed: bool = False
    """The quantized model has lost most of its use. This fails the `collapse` gate."""
    runtimes: dict[str, RuntimeResult] = {}
    """Each runtime that ran the quantized model: `qtool`, `onnxruntime`, `openvino` or `qnn`."""
    judged_in: str | None = None
    """The runtime that `metrics`, `outputs` and the gates describe: the one that did worse."""
    unlike_calibration: list[str] = []
    """The inputs whose values are far from those that the model was calibrated on."""
    inferred: list[str] = []
    """What qtool worked out for itself about the data and the task, as sentences."""
    warnings: list[str] = []


class Baseline(Section):
    """What the earlier report of `--baseline` measured."""

    path: str
    metrics: dict[str, MetricResult]
    outputs: dict[str, OutputResult]


class GateResult(Section):
    """One demand. `value`, `limit`, `margin` and `interval` are in `unit`."""

    name: str
    """The option, then any metric it names: `min-sqnr`, `max-drop top1`. Or `collapse`."""
    subject: str
    """What was measured, in words."""
    passed: bool
    value: float
    bound: Literal["min", "max"]
    limit: float
    margin: float
    """The room left before the gate fails; negative once it has."""
    unit: Literal["points", "%", "dB", "x", "bytes", ""]
    interval: Interval | None = None
    decided: bool = True
    """False when the limit lies inside the interval: there is too little data to be sure."""
    samples_to_decide: int | None = None
    """A rough count that would decide an undecided gate, if `value` stayed the same."""


class LayerCost(Section):
    name: str
    op_type: str
    treatment: Treatment
    output_sqnr_db: float
    """Of the model's output, with only this layer quantized."""
    local_sqnr_db: float | None = None
    """Of this layer's output, given float inputs."""
    accumulated_sqnr_db: float | None = None
    """Of this layer's output, with every layer before it quantized too."""
    clipping_rate: float | None = None
    """The share of values outside the range: of its input or its result, whichever is larger."""
    weight_sqnr_db: float | None = None
    """Local, with only the weights quantized."""
    activation_sqnr_db: float | None = None
    """Local, with only the input and the result quantized."""
    blame: Literal["weights", "activations"] | None = None


class Ranking(Section):
    layers: list[LayerCost]
    """The costliest first."""
    samples: int
    warnings: list[str] = []
