"""What a quantized model says about itself in its metadata. See docs/formats.md."""

import base64
import json
from dataclasses import asdict

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel, NonNegativeInt

from qtool.quantization.context import PlanningContext
from qtool.quantization.plan import MAP_STEPS_PER_OCTAVE, ChannelMap, Plan

_MAPS_KEY = "qtool.channel_maps"
# The sketch of the samples takes under 1% of the file, unless the model is tiny.
_WEIGHTS_PER_HASH, _FEWEST_HASHES = 1024, 16

LayerMaps = dict[str, tuple[ChannelMap | None, ChannelMap | None]]


class _ListedMap(BaseModel, strict=True, extra="forbid"):
    scale: list[float]
    shift: list[float]

    def decoded(self) -> ChannelMap:
        return ChannelMap(np.array(self.scale, np.float32), np.array(self.shift, np.float32))


class _PackedMap(BaseModel, strict=True, extra="forbid"):
    log_scale: str
    half_shift: str | None = None

    def decoded(self) -> ChannelMap:
        steps, packed = np.frombuffer(base64.b64decode(self.log_scale), "<i2"), self.half_shift
        shift = None if packed is None else np.frombuffer(base64.b64decode(packed), "<f2")
        return ChannelMap.near(np.exp2(steps / MAP_STEPS_PER_OCTAVE), shift)


class _StoredMaps(BaseModel, strict=True):
    maps: list[_ListedMap | _PackedMap]
    layers: dict[str, tuple[NonNegativeInt | None, NonNegativeInt | None]]


def write_metadata(model: ir.Model, context: PlanningContext, plan: Plan) -> None:
    layers = [
        {"name": p.name, "op_type": p.op_type, "treatment": p.treatment, "reason": p.reason}
        for p in plan.nodes()
    ]
    ranges = {
        value.name: [float(found.low.min()), float(found.high.max())]
        for value in context.model.graph.inputs
        if (found := context.distribution(value))
    }
    interface = {
        side: {name: asdict(quantizer) for name, quantizer in quantizers.items()}
        for side, quantizers in (("inputs", plan.inputs), ("outputs", plan.outputs))
    }
    for key, content in {
        "qtool.calibration": _describe_calibration(context),
        "qtool.plan": layers,
        "qtool.target": context.options.target if context.target.is_npu else None,
        "qtool.input_ranges": ranges,
        "qtool.interface": interface if plan.inputs or plan.outputs else None,
        _MAPS_KEY: None if context.target.is_npu else _describe_maps(context, plan),
    }.items():
        if content:
            model.metadata_props[key] = json.dumps(content, separators=(",", ":"))


@np.errstate(all="ignore")
def read_channel_maps(model: ir.Model) -> LayerMaps:
    """Each rescaled layer's input and output map, which relate its tensors to the float model's.

    Raises ValueError if they are damaged.
    """
    text = model.metadata_props.get(_MAPS_KEY, '{"maps":[],"layers":{}}')
    stored = _StoredMaps.model_validate_json(text)
    maps = [entry.decoded() for entry in stored.maps]
    if not all(np.isfinite([np.log(x.scale), x.shift]).all() for x in maps):
        raise ValueError("a scale is not positive, or a number is not finite")
    if any(n is not None and n >= len(maps) for pair in stored.layers.values() for n in pair):
        raise ValueError("a map is missing")
    return {
        name: (None if first is None else maps[first], None if second is None else maps[second])
        for name, (first, second) in stored.layers.items()
    }


def _describe_calibration(context: PlanningContext) -> dict[str, object] | None:
    seen = context.calibration
    if seen is None:
        return None
    weights = sum(layer.tensor.size for layer in context.layers)
    sketch = seen.sketch.as_text(max(weights // _WEIGHTS_PER_HASH, _FEWEST_HASHES))
    conventions = {name: value for name, value in asdict(seen.conventions).items() if value}
    return {"samples": seen.samples, "sha256": seen.data_digest, "sketch": sketch, **conventions}


def _describe_maps(context: PlanningContext, plan: Plan) -> dict[str, object] | None:
    numbers: dict[ChannelMap, int] = {}
    layers = {
        layer.name: [m and numbers.setdefault(m, len(numbers)) for m in (p.input_map, p.output_map)]
        for layer in context.layers
        if ((p := plan[layer]).input_map or p.output_map) and not p.formats.weights.block
    }
    return {"maps": [_encode(m) for m in numbers], "layers": layers} if layers else None


def _encode(channel_map: ChannelMap) -> dict[str, object]:
    rounded = ChannelMap.near(channel_map.scale, channel_map.shift)
    if (rounded.scale != channel_map.scale).any() or (rounded.shift != channel_map.shift).any():
        return {"scale": channel_map.scale.tolist(), "shift": channel_map.shift.tolist()}
    steps = np.rint(np.log2(channel_map.scale) * MAP_STEPS_PER_OCTAVE).astype("<i2")
    entry: dict[str, object] = {"log_scale": base64.b64encode(steps.tobytes()).decode()}
    if channel_map.shift.any():
        entry["half_shift"] = base64.b64encode(channel_map.shift.astype("<f2").tobytes()).decode()
    return entry
