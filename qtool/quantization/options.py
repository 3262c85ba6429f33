"""What a user can ask of the quantizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from qtool.options import Options, option
from qtool.quantization.targets import TARGETS

if TYPE_CHECKING:
    TargetName = str
else:
    TargetName = Literal[*TARGETS]
InterfaceType = Literal["float", "uint8", "int8"]


@dataclass(frozen=True, kw_only=True)
class QuantizeOptions(Options):
    weights: Literal["int8", "int4"] = option(
        "int8", "int4 holds MatMul layers in 4-bit blocks, with 8 bits where that pays."
    )
    target: TargetName = option(
        "cpu",
        "cpu is right on any CPU; vnni needs dot-product instructions; qnn is Qualcomm's NPU.",
    )
    activation_bits: Literal["auto", "8", "16"] = option(
        "auto", "auto takes 8 bits, and for --target qnn 16 where they pay.", prepare=str
    )
    shape: tuple[str, ...] = option(
        (),
        "For --target qnn, fix an axis (tokens=128) or a whole input (image=1x3x224x224). "
        "Repeatable. Default: the largest in the data.",
        "NAME=SIZE",
    )
    format: Literal["qdq", "qoperator"] = option(
        "qdq", "QuantizeLinear and DequantizeLinear around layers, or integer operators."
    )
    activations: Literal["auto", "static", "dynamic"] = option(
        "auto",
        "Calibrated ranges, or one for each call; auto mixes calibrated ones and one for each row.",
    )
    method: Literal["auto", "minmax", "percentile", "entropy", "mse"] = option(
        "auto", "How an activation's range is chosen."
    )
    percentile: float = option(
        99.999, "What --method percentile keeps at each end.", above=50, at_most=100
    )
    effort: Literal["default", "high"] = option(
        "default", "high rounds weights against the samples: slower, and closer to float."
    )
    per_channel: bool = option(
        True,
        "A weight scale for each output channel (the default), or one for a layer.",
        flag="--per-channel/--per-tensor",
    )
    bias_correction: bool = option(
        True, "Cancel the constant part of the weights' error. On by default."
    )
    rescale: bool = option(True, "Even out channels by smoothing and equalisation. On by default.")
    input_type: InterfaceType = option("float", "The type of the inputs that were float32.")
    output_type: InterfaceType = option("float", "The type of the outputs that were float32.")
    include: tuple[str, ...] = option(
        (), "Quantize only the layers that match. Repeatable; --exclude wins.", "PATTERN"
    )
    exclude: tuple[str, ...] = option(
        (), "Keep in float: a node name, a glob or an operator type. Repeatable.", "PATTERN"
    )


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Options):
    """Where the layers' treatments come from, and where they are kept."""

    search: bool = option(
        True,
        "Change the model until --max-drop, --min-sqnr, --max-size and --min-int8-share hold "
        "(the default), or only check them.",
    )
    save_plan: Path | None = option(None, "Write each layer's treatment, for --plan.", "FILE")
    plan: Path | None = option(
        None, "Replay a saved plan: same treatments, new scales, no search.", "FILE"
    )
