"""Merging neighbouring steps into one kernel call, now that shapes and layouts are known."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qtool.engine.steps import Lowered, Step
from qtool.engine.view import Value, View
from qtool.kernels import BlockLayer, Quantize, Residual, ToCodes, ToFloat

_WRITE_ROWS = (
    "add",
    "dequantize",
    "elementwise",
    "layer",
    "lookup",
    "multiply",
    "quantize",
    "sigmoid",
)

Rule = Callable[[Step, Step, str], bool]
"""Given a step, a later one and which of its inputs the first makes, tries to extend the first."""


def fuse(lowered: Lowered) -> None:
    """An extended step takes the later one's place, where all its new inputs are ready."""
    _drop_unused(lowered)
    readers = lowered.readers()
    makers: dict[int, Step] = {}
    order: dict[Step, None] = {}
    for step in lowered.steps:
        for maker, role in _candidates(lowered, step, makers):
            made = maker.out
            if maker.kernel == "layer_norm":
                if _quantize_after_norm(maker, step, keep_float=readers[made.buffer] > 1):
                    break
            elif readers[made.buffer] == 1 and _RULES[maker.kernel](maker, step, role):
                maker.outputs["out"] = made._replace(buffer=step.out.buffer, dtype=step.out.dtype)
                makers[step.out.buffer] = maker
                del order[maker]
                order[maker] = None
                break
        else:
            order[step] = None
            if step.kernel in _RULES or step.kernel == "layer_norm":
                makers[step.out.buffer] = step
    lowered.steps = _without_copies(lowered, list(order), readers)


def _without_copies(lowered: Lowered, steps: list[Step], readers: Counter[int]) -> list[Step]:
    """A kernel whose result is only copied, into a Concat for instance, writes there itself."""
    makers: dict[int, Step] = {}
    kept = []
    for step in steps:
        x = step.inputs["x"] if step.kernel == "copy" else None
        if isinstance(x, View) and x.buffer in makers and readers[x.buffer] == 1:
            maker, same = makers[x.buffer], (x.shape, x.dtype) == (step.out.shape, step.out.dtype)
            if same and lowered.covers(x) and (target := _in_place_of(maker, step.out)):
                maker.outputs["out"] = target
                continue
        kept.append(step)
        is_whole = step.kernel == "copy" and lowered.covers(
            step.out.transpose(step.out.memory_order)
        )
        if is_whole or (step.kernel in _WRITE_ROWS and lowered.covers(step.out)):
            makers[step.out.buffer] = step
    return kept


def _in_place_of(maker: Step, place: View) -> View | None:
    if place.is_contiguous:
        return maker.out._replace(buffer=place.buffer, offset=place.offset)
    target = place.reshaped(maker.out.shape) if maker.out.is_contiguous else None
    return target if target and target.has_even_rows else None


def _drop_unused(lowered: Lowered) -> None:
    needed, kept = set(lowered.returned), []
    for step in reversed(lowered.steps):
        empty = not any(view.size for view in step.outputs.values())
        if not empty and not needed.isdisjoint(step.writes):
            needed.update(step.reads)
            kept.append(step)
    lowered.steps = kept[::-1]


def _candidates(lowered: Lowered, step: Step, makers: dict[int, Step]) -> list[tuple[Step, str]]:
    """The makers of those inputs that `step` maps one to one onto its result, latest first."""
    if step.kernel not in ("add", "elementwise", "gelu", "lookup", "quantize"):
        return []
    found = [
        (x.buffer, role)
        for role, x in step.inputs.items()
        if isinstance(x, View)
        and x.buffer in makers
        and "out" in makers[x.buffer].outputs
        and x.shape == step.out.shape
        and lowered.covers(x)
    ]
    return [(makers[buffer], role) for buffer, role in sorted(found, reverse=True)]


def _fits(spec: Quantize, step: Step, width: int) -> bool:
    """Whether the quantizer's vectors, if any, run along the maker's channels."""
    vectors = (spec.shift, spec.multiplier, spec.output.scale, spec.output.zero_point)
    plain = not any(isinstance(vector, np.ndarray) for vector in vectors)
    return plain or step.out.shape[-1] == width


def _other_operand(maker: Step, step: Step, role: str) -> Value | None:
    """The second operand of an addition, in the shape of the maker's result."""
    (other,) = (x for name, x in step.inputs.items() if name != role)
    if other.shape != step.out.shape:
        return None
    if isinstance(other, View):
        return other.reshaped(maker.out.shape)
    return np.ascontiguousarray(other).reshape(maker.out.shape)


def _extend_product(maker: Step, step: Step, role: str) -> bool:
    epilogue, width = maker.spec["epilogue"], maker.out.shape[-1]
    has_residual, residual = "residual" in maker.inputs, None
    if isinstance(epilogue, ToCodes) and epilogue.table is None:
        if step.kernel == "lookup":
            epilogue = replace(epilogue, table=step.spec["table"])
        elif step.kernel == "add" and not has_residual:
            if (residual := _other_operand(maker, step, role)) is None:
                return False
            other = step.spec["b_quant" if role == "a" else "a_quant"]
            own, written = step.spec[f"{role}_quant"], epilogue.output
            if (own.scale, own.zero_point) != (written.scale, written.zero_point):
                return False
            epilogue = replace(epilogue, residual=Residual(other, step.spec["out_quant"]))
        else:
            return False
    elif not isinstance(epilogue, ToFloat) or epilogue.quantize:
        return False
    elif step.kernel == "quantize" and _fits(spec := step.spec["spec"], step, width):
        stages = (epilogue.bias, epilogue.gelu, spec.shift, spec.multiplier)
        bare = all(stage is None for stage in stages) and not has_residual
        bare &= "row_steps" not in maker.inputs
        bare &= not isinstance(maker.spec.get("layer"), BlockLayer)  # it has no integer total
        if bare and np.ndim(spec.output.scale) == np.ndim(spec.output.zero_point) == 0:
            epilogue = ToCodes(spec.output)
        else:
            epilogue = replace(epilogue, quantize=spec)
    elif step.kernel == "gelu" and not epilogue.gelu:
        epilogue = replace(epilogue, gelu=step.spec["kind"])
    elif step.spec.get("op") == "Add" and not (epilogue.gelu or has_residual):
        (other,) = (x for name, x in step.inputs.items() if name != role)
        if other.dtype != np.float32:
            return False
        is_vector = other.shape[-1:] == (width,) == (other.size,)
        if isinstance(other, np.ndarray) and is_vector and epilogue.bias is None:
            epilogue = replace(epilogue, bias=other.ravel())
        elif (residual := _other_operand(maker, step, role)) is None:
            return False
    else:
        return False
    maker.spec["epilogue"] = epilogue
    if residual is not None:
        maker.inputs["residual"] = residual
    return True


def _extend_by_quantize(maker: Step, step: Step, role: str) -> bool:
    shape = maker.out.shape or (1,)
    width = shape[1] * shape[3] if maker.kernel == "attention" else shape[-1]
    if step.kernel != "quantize" or "quantize" in maker.spec:
        return False
    if not _fits(step.spec["spec"], step, width):
        return False
    maker.spec["quantize"] = step.spec["spec"]
    return True


def _quantize_after_norm(maker: Step, step: Step, keep_float: bool) -> bool:
    made = maker.out
    if step.kernel != "quantize" or "codes" in maker.outputs:
        return False
    if not _fits(step.spec["spec"], step, made.shape[-1]):
        return False
    maker.spec["spec"] = replace(maker.spec["spec"], quantize=step.spec["spec"])
    maker.outputs["codes"] = made._replace(buffer=step.out.buffer, dtype=step.out.dtype)
    if not keep_float:
        del maker.outputs["out"]
    return True


_RULES: dict[str, Rule] = {
    "attention": _extend_by_quantize,
    "gelu": _extend_by_quantize,
    "layer": _extend_product,
    "matmul": _extend_product,
}
