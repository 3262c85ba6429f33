"""The sizes of a model's inputs: from `--shape`, from its data, or made up."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from qtool.errors import QtoolError, suggestion
from qtool.signature import TensorSpec, fits

Sizes = dict[str, list[int]]
"""By the name of an input or of an axis."""

_IMAGE_SIDE, _SEQUENCE_LENGTH = 224, 64


def parse_shapes(shapes: Sequence[str]) -> Sizes:
    sizes = {}
    for text in shapes:
        name, _, value = text.rpartition("=")
        parts = value.lower().replace(",", "x").split("x")
        if not name or not all(part.strip().isdecimal() and int(part) for part in parts):
            raise QtoolError(
                f"Cannot read --shape {text}. Write AXIS=SIZE, like tokens=128, "
                "or INPUT=SHAPE, like image=1x3x224x224."
            )
        sizes[name] = [int(part) for part in parts]
    return sizes


def check_names(sizes: Sizes, inputs: Collection[TensorSpec]) -> None:
    known = {n for spec in inputs for n in (spec.name, *(spec.shape or ())) if isinstance(n, str)}
    for name in sizes.keys() - known:
        raise QtoolError(f"--shape: no input or axis is called {name!r}.{suggestion(name, known)}")


def with_sizes(inputs: Sequence[TensorSpec], sizes: Sizes) -> tuple[TensorSpec, ...]:
    """A whole shape also fixes its axes wherever else they appear."""
    axes = {name: own for name, own in sizes.items() if all(x.name != name for x in inputs)}
    for spec in (spec for spec in inputs if spec.name in sizes):
        if not fits(sizes[spec.name], spec.shape):
            raise QtoolError(
                f"--shape gives the shape {sizes[spec.name]}, but the model takes {spec}."
            )
        for axis, size in zip(spec.shape or (), sizes[spec.name], strict=False):
            if isinstance(axis, str):
                axes.setdefault(axis, [size])

    def sized(spec: TensorSpec) -> TensorSpec:
        if spec.name in sizes:
            return replace(spec, shape=tuple(sizes[spec.name]))
        for axis in (
            x for x in spec.shape or () if isinstance(x, str) and len(axes.get(x, [])) > 1
        ):
            raise QtoolError(f"--shape: {axis!r} is one axis, so give it one size.")
        shape = (axes[x][0] if isinstance(x, str) and x in axes else x for x in spec.shape or ())
        return replace(spec, shape=spec.shape and tuple(shape))

    return tuple(map(sized, inputs))


def filled_in(
    inputs: Sequence[TensorSpec], shapes: Mapping[str, Sequence[int | str | None] | None]
) -> tuple[TensorSpec, ...]:
    """Each open size becomes the fixed one of `shapes`, where that has one."""

    def filled(spec: TensorSpec) -> TensorSpec:
        other = shapes.get(spec.name)
        own = other if spec.shape is None else spec.shape
        if other is None or own is None or len(own) != len(other):
            return spec
        pairs = zip(own, other, strict=True)
        sizes = (b if isinstance(b, int) and not isinstance(a, int) else a for a, b in pairs)
        return replace(spec, shape=tuple(sizes))

    return tuple(map(filled, inputs))


def usual_shape(spec: TensorSpec, batch: int = 1) -> list[int]:
    """With a likely size for each open axis."""
    if spec.shape is None:
        raise QtoolError(f"The input {spec} has no rank. Give --shape {spec.name}=AxBxC or --data.")
    usual = _IMAGE_SIDE if len(spec.shape) == 4 else _SEQUENCE_LENGTH
    return [
        size if isinstance(size, int) else usual if axis else batch
        for axis, size in enumerate(spec.shape)
    ]
