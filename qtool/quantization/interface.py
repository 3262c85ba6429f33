"""Quantized model inputs and outputs, for callers that hold 8-bit data themselves."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from qtool.errors import QtoolError
from qtool.graph.scores import score_ranges
from qtool.quantization.context import PlanningContext
from qtool.quantization.plan import Plan, Quantizer
from qtool.quantization.ranges import covering, full_range, quantizer_for


def plan_interface(context: PlanningContext, plan: Plan) -> None:
    graph, options = context.model.graph, context.options
    plan.inputs = _quantizers(context, plan, graph.inputs, options.input_type, "input")
    plan.outputs = _quantizers(context, plan, graph.outputs, options.output_type, "output")


def _quantizers(
    context: PlanningContext, plan: Plan, values: Sequence[ir.Value], dtype: str, side: str
) -> dict[str, Quantizer]:
    if dtype == "float":
        return {}
    if context.calibration is None:
        raise QtoolError(f"--{side}-type needs calibrated ranges. Add --data or --calibration.")
    inner = context.target.activations
    if inner.symmetric and dtype != inner.dtype:
        raise QtoolError(
            f"The {context.options.target} target takes no {dtype} tensors. "
            f"Use --{side}-type {inner.dtype}."
        )
    floats = [value for value in values if value.dtype == ir.DataType.FLOAT]
    if not floats and not any(value.dtype and value.dtype.numpy() == dtype for value in values):
        raise QtoolError(f"The model has no float32 {side} to quantize. Leave out --{side}-type.")
    quantizers = {}
    scores = score_ranges(context.model) if side == "output" else {}
    for value in floats:
        name, distribution = str(value.name), context.distribution(value)
        if distribution is None:
            raise QtoolError(
                f"The {side} {name!r} was empty or not finite in calibration, so it has no range. "
                f"Leave out --{side}-type."
            )
        tensor = None if name in plan.restored else plan.tensors.get(name)
        if tensor and tensor.quantizer.bits == 8:
            # The same grid as inside the model, so that nothing is rounded twice.
            quantizers[name] = tensor.quantizer.retyped(dtype)
        else:
            chosen = covering(full_range(distribution), scores.get(value), distribution)
            quantizers[name] = quantizer_for(*chosen, replace(inner, dtype=dtype))
    return quantizers
