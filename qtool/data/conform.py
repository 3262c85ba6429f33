"""Checking arrays against a model's inputs, and converting them where nothing is lost."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from qtool.errors import QtoolError, suggestion
from qtool.signature import Array, TensorSpec, fits

FEEDS_HINT = "For a model with scalar or state inputs, save one file a call and pass --feeds."


def listing(items: Collection[object], limit: int = 8) -> str:
    shown = ", ".join(repr(item) for item, _ in zip(items, range(limit), strict=False))
    return shown + (f" and {len(items) - limit} more" if len(items) > limit else "") or "nothing"


def keys_for(inputs: Sequence[TensorSpec], keys: Collection[str], where: str) -> dict[str, str]:
    """The key that holds each input's array. `arr_0` is NumPy's key for an unnamed one."""
    if len(inputs) == 1 and set(keys) - {"labels"} == {"arr_0"}:
        return {inputs[0].name: "arr_0"}
    for spec in inputs:
        if spec.name not in keys:
            names = [other.name for other in inputs]
            held = "one unnamed array" if list(keys) == ["arr_0"] else listing(keys)
            raise QtoolError(
                f"{where} has no array for the model's input {spec.name!r}: it holds {held}."
                f"{suggestion(spec.name, set(keys) - set(names) - {'labels'})} "
                f"Save an .npz with the keys {listing(names)}."
            )
    return {spec.name: spec.name for spec in inputs}


def fixed_batch_size(inputs: Sequence[TensorSpec]) -> int | None:
    sizes = {spec.shape[0] for spec in inputs if spec.shape and isinstance(spec.shape[0], int)}
    if len(sizes) > 1 or 0 in sizes:
        raise QtoolError(
            f"The model's inputs share no batch axis: {'; '.join(map(str, inputs[:8]))}. "
            + FEEDS_HINT
        )
    return sizes.pop() if sizes else None


def check_samples_shape(spec: TensorSpec, shape: tuple[int, ...], where: str) -> None:
    """Axis 0 counts samples, so only the other axes must fit."""
    wanted = None if spec.shape is None else (None, *spec.shape[1:])
    if not shape or spec.shape == ():
        fix = FEEDS_HINT
    elif fits(shape, wanted):
        return
    elif len(shape) == 4 and fits((shape[0], shape[3], *shape[1:3]), wanted):
        fix = "The model wants channels first: transpose(0, 3, 1, 2)."
    elif len(shape) == 4 and fits((shape[0], *shape[2:], shape[1]), wanted):
        fix = "The model wants channels last: transpose(0, 2, 3, 1)."
    else:
        fix = "Put samples on axis 0 and match the other axes."
    raise wrong_shape(spec, shape, where, fix)


def wrong_shape(spec: TensorSpec, shape: Sequence[int], where: str, fix: str) -> QtoolError:
    return QtoolError(
        f"{where} has the shape {list(shape)} for {spec.name!r}, but the model takes {spec}. {fix}"
    )


def check_type(spec: TensorSpec, dtype: np.dtype[Any], where: str) -> None:
    if spec.dtype is None:
        raise QtoolError(
            f"The model's input {spec.name!r} is a sequence or a map, which qtool cannot feed. "
            "Export the model with tensor inputs."
        )
    if dtype == spec.dtype:
        return
    # Integers for a float input are usually raw pixels, which would give nonsense in silence.
    to_float = "fbiu" if is_mask(spec.name) else "fb"
    accepted = {"O": "U", "b": "biu", "i": "biu", "u": "biu"}.get(spec.dtype.kind, to_float)
    if dtype.kind not in accepted:
        held = "Python objects, which qtool never unpickles," if dtype.hasobject else dtype
        raise QtoolError(
            f"{where} has {held} for {spec.name!r}, but the model takes the type {spec.dtype}. "
            f"Preprocess the data as in training and save it as {spec.dtype}."
        )


def converted(
    spec: TensorSpec, array: Array, names: Sequence[str], where: str, has_gaps: bool = False
) -> Array:
    """A contiguous array of the input's type. `names` are those of its rows, or of the call."""
    check_type(spec, array.dtype, where)
    with np.errstate(all="ignore"):
        result = np.asarray(array, spec.dtype, order="C")
    if result.dtype.kind in "biu" and result.dtype != array.dtype:
        bad, fault = result != array, f"a value that {spec.dtype} cannot hold"
    elif result.dtype.kind == "f":
        # An additive attention mask may hold minus infinity.
        bad = ~(result < np.inf) if is_mask(spec.name) else ~np.isfinite(result)
        bad = np.isinf(result) if has_gaps else bad
        fault = f"NaN, infinity or a value too large for {spec.dtype}"
    else:
        return result
    if bad.any():
        row = int(bad.reshape(len(names), -1).any(axis=1).argmax())
        raise QtoolError(
            f"{where} has {fault} in {spec.name!r}, sample {names[row]}. Fix or remove that sample."
        )
    return result


def is_attention_mask(name: str) -> bool:
    """Whether made-up feeds should fill it with ones. Real data's masks are checked instead."""
    name = name.lower().split(":")[0]
    return name in ("mask", "masks") or name.endswith(("attention_mask", "attn_mask", "input_mask"))


def is_mask(name: str) -> bool:
    return "mask" in name.lower()
