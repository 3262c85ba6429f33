"""Taking a large image through several layers a band of lines at a time, so it stays in cache."""

from dataclasses import replace
from itertools import pairwise
from math import ceil

from qtool.engine.steps import Lowered, Step
from qtool.engine.view import Value, View, dense_strides
from qtool.kernels import PreparedLayer, Window

# Measured on two cores of an AMD EPYC, with 1 MiB of level-2 cache each.
_LEAST_BYTES = 3 << 20  # of a tensor between two layers
_BAND_BYTES = 1 << 20
_MOST_REPEATED = 0.1  # of the work, since neighbouring bands need some of the same lines


def cut_into_bands(lowered: Lowered) -> None:
    readers = lowered.readers()
    chains: list[list[Step]] = []
    for step in lowered.steps:
        last = chains[-1][-1] if chains else None
        follows = last and _feeds(lowered, last, step) and readers[last.out.buffer] == 1
        if follows and _repeated([*chains[-1], step]) <= _MOST_REPEATED:
            chains[-1].append(step)
        else:
            chains.append([step])
    lowered.steps = [x for c in chains for x in (_in_bands(lowered, c) if len(c) > 1 else c)]


def _window_of(step: Step) -> Window | None:
    """Of a convolution over one image with two axes."""
    window, layer = (
        step.spec.get("window") if step.kernel == "float_conv" else None,
        step.spec.get("layer"),
    )
    if isinstance(layer, PreparedLayer) and layer.window and "params" not in step.inputs:
        window = replace(layer.window, pads=step.spec["pads"])
    return window if window and len(window.kernel) == 2 and step.out.shape[0] == 1 else None


def _feeds(lowered: Lowered, first: Step, second: Step) -> bool:
    if not (_window_of(first) and _window_of(second)) or len(first.outputs) > 1:
        return False
    x, is_large = second.inputs["x"], lowered.buffer_bytes[first.out.buffer] >= _LEAST_BYTES
    is_same = isinstance(x, View) and (x.buffer, x.shape) == (first.out.buffer, first.out.shape)
    return (
        is_same
        and is_large
        and isinstance(x, View)
        and lowered.covers(x)
        and lowered.covers(first.out)
    )


def _bands(chain: list[Step]) -> list[list[range]]:
    """For each band, the lines that each step makes. Those that the first reads come before."""
    largest = max(step.out.size * step.out.dtype.itemsize for step in chain[:-1])
    height = chain[-1].out.shape[1]
    count = min(ceil(largest / _BAND_BYTES), height)
    bands = [[range(n * height // count, (n + 1) * height // count)] for n in range(count)]
    for step in reversed(chain):
        for band in bands:
            reach = _reach(step, band[0])
            band.insert(0, range(max(reach.start, 0), min(reach.stop, step.inputs["x"].shape[1])))
    return bands


def _reach(step: Step, lines: range) -> range:
    """The input's lines under these, with the padding."""
    window = _window_of(step)
    assert window is not None
    stride, span = window.strides[0], (window.kernel[0] - 1) * window.dilations[0] + 1
    return (
        range(lines.start * stride - window.pads[0], lines[-1] * stride - window.pads[0] + span)
        if lines
        else lines
    )


def _repeated(chain: list[Step]) -> float:
    bands = _bands(chain)
    if not all(lines for band in bands for lines in band):  # one lies wholly in the padding
        return 1.0
    made = [sum(len(band[n]) for band in bands) / x.out.shape[1] for n, x in enumerate(chain, 1)]
    sizes = [step.out.size for step in chain]
    return sum(share * size for share, size in zip(made, sizes, strict=True)) / sum(sizes) - 1


def _in_bands(lowered: Lowered, chain: list[Step]) -> list[Step]:
    steps = []
    for band in _bands(chain):
        x = _lines_of(chain[0].inputs["x"], band[0])
        for step, (read, made) in zip(chain, pairwise(band), strict=True):
            outputs = {
                name: view.sliced(1, slice(made.start, made.stop))
                for name, view in step.outputs.items()
            }
            if step is not chain[-1]:
                out = outputs["out"]
                lowered.buffer_bytes.append(out.size * out.dtype.itemsize)
                outputs["out"] = View(
                    len(lowered.buffer_bytes) - 1, out.dtype, out.shape, dense_strides(out.shape)
                )
            inputs = {name: _lines_of(value, made) for name, value in step.inputs.items()} | {
                "x": x
            }
            macs = step.macs * len(made) // step.out.shape[1]
            steps.append(
                Step(step.kernel, inputs, outputs, _padded(step, read, made), step.name, macs)
            )
            x = outputs["out"]
    return steps


def _lines_of(x: Value, lines: range) -> Value:
    """Of an image, or of something that broadcasts to one."""
    if x.ndim < 3 or x.shape[-3] == 1:
        return x
    part = slice(lines.start, lines.stop)
    return x.sliced(x.ndim - 3, part) if isinstance(x, View) else x[..., part, :, :]


def _padded(step: Step, read: range, made: range) -> dict[str, object]:
    window, reach = _window_of(step), _reach(step, made)
    assert window is not None
    pads = read.start - reach.start, window.pads[1], reach.stop - read.stop, window.pads[3]
    own = {"pads": pads} if step.kernel == "layer" else {"window": replace(window, pads=pads)}
    return {**step.spec, **own}
