"""What a quantized model says about itself in its metadata. See docs/formats.md."""

import base64
import json
from dataclasses import asdict

import numpy as np
import onnx_ir as ir

from qtool.quantization.context import PlanningContext
from qtool.quantization.plan import MAP_STEPS_PER_OCTAVE, ChannelMap, Plan

_MAPS_KEY = "qtool.channel_maps"
# The sketch of the samples takes under 1% of the file, unless the model is tiny.
_WEIGHTS_PER_HASH, _FEWEST_HASHES = 1024, 16

LayerMaps = dict[str, tuple[ChannelMap | None, ChannelMap | None]]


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
        "qtool.input_ranges": ranges,
        "qtool.interface": interface if plan.inputs or plan.outputs else None,
        _MAPS_KEY: _describe_maps(context, plan),
    }.items():
        if content:
            model.metadata_props[key] = json.dumps(content, separators=(",", ":"))


def read_channel_maps(model: ir.Model) -> LayerMaps:
    """Each rescaled layer's input and output map, which relate its tensors to the float model's."""
    document = json.loads(model.metadata_props.get(_MAPS_KEY, '{"maps":[],"layers":{}}'))
    maps = [_decode(entry) for entry in document["maps"]]
    return {
        name: (None if first is None else maps[first], None if second is None else maps[second])
        for name, (first, second) in document["layers"].items()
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
        if (p := plan[layer]).input_map or p.output_map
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


def _decode(entry: dict[str, str]) -> ChannelMap:
    if "scale" in entry:
        return ChannelMap(
            np.array(entry["scale"], np.float32), np.array(entry["shift"], np.float32)
        )
    steps = np.frombuffer(base64.b64decode(entry["log_scale"]), "<i2")
    shift = (
        np.frombuffer(base64.b64decode(entry["half_shift"]), "<f2")
        if "half_shift" in entry
        else None
    )
    return ChannelMap.near(np.exp2(steps / MAP_STEPS_PER_OCTAVE), shift)
