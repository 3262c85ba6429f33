"""Measuring sensitivities on a few samples.

A random direction at the outputs is carried back through the model. The mean square of the
gradient at any place then is the outputs' error power for each unit of random error there. So one
backward pass serves every channel of every tensor and weight.
"""

import math
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from qtool import progress
from qtool.calibration.gradients.outputs import JudgedOutputs
from qtool.calibration.gradients.rules import Step
from qtool.calibration.gradients.tape import (
    Gradients,
    Tape,
    Tensors,
    is_float_array,
    noise_like,
    relative_effect,
)
from qtool.calibration.gradients.windows import conv_windows
from qtool.calibration.sensitivity import Kind, Sensitivities, is_possible
from qtool.calibration.sites import after_clamp, find_sites, inner_name, inner_sites
from qtool.calibration.tokens import limit_loud_tokens, row_peaks
from qtool.data.dataset import Batch, Dataset
from qtool.errors import QtoolError
from qtool.graph.ends import float_ends
from qtool.graph.layers import Layer, find_layers, find_other_weights
from qtool.kernels.cpus import available_cpus
from qtool.measure.tokens import real_token_mask
from qtool.notices import warn
from qtool.resources import Resources
from qtool.signature import Array

_FEWEST_SAMPLES, _MOST_SAMPLES, _SAMPLES_AT_ONCE = 4, 64, 2
# In multiply-accumulates of the forward pass. The first is spent in any case, and the second where
# a few samples hold most of the error, as in a detector.
_LEAST_WORK, _MOST_WORK, _WORK_OF_A_VALUE = 1e10, 2e11, 100
_ENOUGH_EQUAL_SAMPLES, _EVEN_SHARE = 6, 0.8
_BYTES_AT_ONCE = 2 << 30
_DIRECTIONS = 8  # of a layer's outputs, along which its weights' gradient is taken
_MOST_TAPS = 256
_STEPS = 255
_ROUNDINGS = "rounded", "requantized"

_Sums = dict[tuple[str, str], Array]


@dataclass(frozen=True)
class _Survey:
    """What a first, forward pass finds in one call."""

    ends: dict[ir.Value, Array]
    moments: dict[ir.Value, Array]
    """(low, high or mean; channel) of the layers' inputs and results."""
    work: float
    bytes: int


def measure_sensitivities(
    model: ir.Model,
    dataset: Dataset,
    resources: Resources,
    *,
    generates: bool = False,
    for_npu: bool = False,
) -> Sensitivities:
    """The result does not depend on the number of threads. With `generates`, the error is KL."""
    try:
        tape = Tape(model, resources, in_stages=generates)
        return _measure(_Measurer(tape, generates, for_npu), dataset, resources)
    except QtoolError as error:  # the model runs, but not with all of its tensors as outputs
        warn(f"What each layer costs at the outputs is guessed, and not measured. {error}")
        return Sensitivities()


def _measure(measurer: "_Measurer", dataset: Dataset, resources: Resources) -> Sensitivities:
    if not (measurer.ends and (measurer.layers or measurer.others)):
        return Sensitivities()
    places = _spread_out(len(dataset))[:_MOST_SAMPLES]
    calls = (_call(dataset, place) for place in places)
    first = measurer.survey(_call(dataset, 0))
    lanes = max(min(resources.threads or available_cpus(), _BYTES_AT_ONCE // first.bytes), 1)
    fewest = max(int(_LEAST_WORK / first.work), _FEWEST_SAMPLES)
    totals: _Sums = defaultdict(lambda: np.zeros(()))
    errors, samples = list[float](), 0
    with (
        progress.task("Measuring sensitivity"),
        threadpool_limits(1),
        ThreadPoolExecutor(lanes) as pool,
    ):
        wave = list(islice(calls, fewest))
        measurer.prepare(wave, [first, *pool.map(measurer.survey, wave[1:])])
        most = _MOST_WORK / first.work * 2 / (1 + len(measurer.outputs.labels))
        while wave:
            for sums in pool.map(measurer.measure, wave, count(len(errors))):
                errors.append(sum(x[0] for (kind, _), x in sums.items() if kind in _ROUNDINGS))
                for key, array in sums.items():
                    if totals[key].shape in ((), array.shape):
                        totals[key] = totals[key] + array
            samples += sum(batch.count for batch in wave)
            enough = min(_ENOUGH_EQUAL_SAMPLES, _EVEN_SHARE * len(errors))
            is_open = len(errors) < most and _equal_samples(errors) < enough
            wave = list(islice(calls, _SAMPLES_AT_ONCE * is_open))
    arrays = measurer.finished({key: total / len(errors) for key, total in totals.items()})
    return Sensitivities(samples, measurer.outputs.labels, arrays) if arrays else Sensitivities()


def _spread_out(length: int) -> list[int]:
    """Positions in an order such that the first few, however many, cover all of the data."""
    bits = range(_MOST_SAMPLES.bit_length())
    shares = (sum((n >> bit & 1) / (2 << bit) for bit in bits) for n in range(2 * _MOST_SAMPLES))
    return list(dict.fromkeys(int(share * length) for share in shares))


def _call(dataset: Dataset, place: int) -> Batch:
    batch = next(dataset.subset([place]).batches(1))
    return replace(batch, token_mask=real_token_mask(batch))


def _equal_samples(errors: list[float]) -> float:
    """How many samples with equal errors would tell as much as these."""
    squares = sum(error * error for error in errors)
    return sum(errors) ** 2 / squares if squares else 0.0


class _Measurer:
    def __init__(self, tape: Tape, generates: bool, for_npu: bool) -> None:
        self._tape, model, self._generates = tape, tape.model, generates
        layers = find_layers(model)
        self.ends = float_ends(model)
        self.layers = {layer.node: layer for layer in layers if layer.node.graph is model.graph}
        self.others = {weight.node for weight in find_other_weights(model)}
        self._sites = find_sites(model, layers)
        self._inner = inner_sites(model, layers) if for_npu else {}
        self._results = {after_clamp(x.output): x for x in self.layers.values() if not x.reads_rows}
        self._means: dict[ir.Value, Array] = {}
        self._steps: dict[ir.Value, Array] = {}

    @np.errstate(all="ignore")
    def survey(self, batch: Batch) -> _Survey:
        layers, ends, moments, work, size = self.layers.values(), {}, {}, 1.0, 1
        depths = {x.output.name: x.tensor.size / x.outputs for x in layers}
        watched = {
            v.name: (v, x) for v, x in (self._results | {x.input: x for x in layers}).items()
        }
        judged = {value.name: value for value in self.ends}
        for name, x in self._tape.forward(batch.feeds).items():
            if isinstance(x, np.ndarray):
                work, size = (
                    work + (_WORK_OF_A_VALUE + depths.get(name, 0)) * x.size,
                    size + x.nbytes,
                )
            if name in judged and is_float_array(x):
                ends[judged[name]] = x
            if name in watched and is_float_array(x):
                value, layer = watched[name]
                x = batch.real_tokens(x, layer.channel_axis)
                x = _by_channel(limit_loud_tokens(x) if layer.reads_rows else x, layer.channel_axis)
                moments[value] = np.array([x.min((0, 2)), x.max((0, 2)), x.mean((0, 2))])
        return _Survey({v: ends[v] for v in self.ends if v in ends}, moments, work, size)

    @np.errstate(all="ignore")
    def prepare(self, calls: list[Batch], surveys: list[_Survey]) -> None:
        self.outputs = JudgedOutputs(
            [(b, s.ends) for b, s in zip(calls, surveys, strict=True)], generates=self._generates
        )
        for value in {value for survey in surveys for value in survey.moments}:
            seen = [survey.moments[value] for survey in surveys if value in survey.moments]
            lows, highs, means = np.swapaxes(seen, 0, 1)
            self._means[value] = means.mean(0)
            self._steps[value] = np.maximum(highs.max(0) - lows.min(0), 1e-20) / _STEPS

    @np.errstate(all="ignore")
    def measure(self, batch: Batch, seed: int) -> _Sums:
        tensors, random = self._tape.forward(batch.feeds), np.random.default_rng(seed)
        groups = len(self.outputs.labels)
        sums: _Sums = {}
        for group in range(groups):
            seeds = self.outputs.seeds(group, batch, tensors, random)
            for step, handed in self._tape.backward(tensors, seeds, random):
                by_output, pooled = self._observe(step, handed, tensors, random)
                for key, row in by_output.items():
                    sums.setdefault(key, np.zeros((groups, len(row))))[group] = row
                for key, array in pooled.items():
                    sums[key] = sums.get(key, 0) + array.astype(np.float64)
        return sums

    @np.errstate(all="ignore")
    def finished(self, totals: _Sums) -> dict[tuple[Kind, str], Array]:
        found: dict[tuple[Kind, str], Array] = {}
        for kind in ("tensor", "input", "output", "relative"):
            found |= {(kind, name): x for (its, name), x in totals.items() if its == kind}
        for (_, name), (weighted, weights) in (x for x in totals.items() if x[0][0] == "peaks"):
            found["row_peak", name] = np.array([[weighted / weights]])
        for layer in (x for x in self.layers.values() if ("weights", x.name) in totals):
            name, (groups, _, _, taps) = layer.name, layer.filter_shape
            reach = totals["output", name].sum(0).reshape(groups, -1).sum(1, keepdims=True)
            variance = totals["weights", name] / np.maximum(reach, 1e-300) / taps
            found["variance", name] = variance.reshape(1, -1)
            if ("taps", name) in totals:
                found["taps", name] = totals["taps", name] / np.trace(totals["taps", name]) * taps
            pairs = (totals.get((side, name), np.ones(2)) for side in _ROUNDINGS)
            found["coherence", name] = np.array([[real / max(w, 1e-300) for real, w in pairs]])
        arrays = {key: array.astype(np.float32) for key, array in found.items()}
        return {key: array for key, array in arrays.items() if is_possible(key[0], array)}

    def _observe(
        self, step: Step, handed: Gradients, tensors: Tensors, random: np.random.Generator
    ) -> tuple[_Sums, _Sums]:
        """What is kept for each group of outputs, and what is summed over them."""
        node, rows, pooled = step.node, _Sums(), _Sums()
        for value, g in zip(node.outputs, step.gradients, strict=True):
            if g is not None and g.size and value in self._inner:
                rows["tensor", inner_name(value.name)] = _powers(g, self._inner[value].axis)
            if g is not None and g.size and value in self._sites:
                rows["tensor", str(value.name)] = _powers(g, self._sites[value].axis)
                if (maker := self._results.get(value)) and value in self._steps:
                    x = tensors[str(value.name)]
                    pooled["requantized", maker.name] = self._rounding(value, x, g, maker)
        if node in self.others:
            rows["relative", str(node.name)] = np.array([relative_effect(step)])
        layer = self.layers.get(node)
        if layer and layer.input in handed and layer.input in self._steps and step.y.size:
            g, name = handed[layer.input], layer.name
            rows["input", name] = _powers(g, layer.channel_axis)
            rows["output", name] = _powers(step.g, layer.channel_axis)
            pooled["rounded", name] = self._rounding(layer.input, step.x, g, layer)
            if layer.reads_rows:
                matters = np.einsum("...c,...c->...", g, g).ravel().astype(np.float64)
                peaks = np.square(row_peaks(step.x), dtype=np.float64)
                pooled["peaks", name] = np.array([matters @ peaks, matters.sum()])
            if layer.has_output_channels:
                slopes = _weight_gradients(layer, step, self._means[layer.input], random)
                pooled["weights", name] = np.einsum("gdit,gdit->gi", slopes, slopes)
                if 1 < slopes.shape[3] <= _MOST_TAPS:
                    kernels = slopes.reshape(-1, slopes.shape[3])
                    pooled["taps", name] = kernels.T @ kernels
        return rows, pooled

    def _rounding(self, value: ir.Value, x: Array, g: Array, layer: Layer) -> Array:
        """The effect of rounding a tensor by channel, and that of random errors of that size."""
        steps = self._steps[value]
        effects = _by_channel(x, layer.channel_axis) / steps[:, None]
        effects -= np.rint(effects)
        effects *= _by_channel(g, layer.channel_axis)
        powers = effects.sum((0, 2)) ** 2, np.einsum("ocp,ocp->c", effects, effects)
        found: Array = np.array(powers) @ np.square(steps, dtype=np.float64)
        return found


def _by_channel(x: Array, axis: int | None) -> Array:
    """With the axes (before the channels, channel, after them)."""
    if axis is None or x.ndim < -axis:
        return x.reshape(1, 1, -1)
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)


def _powers(g: Array, axis: int | None) -> Array:
    g = _by_channel(g, axis)
    powers: Array = np.einsum("ocp,ocp->c", g, g)
    return powers


def _weight_gradients(layer: Layer, step: Step, mean: Array, random: np.random.Generator) -> Array:
    """(group, direction, input, tap). Bias correction undoes the error at the input's mean."""
    groups, outputs, inputs, _ = layer.filter_shape
    mix: Array = np.eye(min(outputs, _DIRECTIONS), outputs, dtype=np.float32)
    if outputs > _DIRECTIONS:
        mix = noise_like(mix, random) / np.float32(math.sqrt(_DIRECTIONS))
    if layer.reads_rows:
        x = step.x.reshape(-1, inputs) - mean
        slopes: Array = (mix @ step.g.reshape(-1, outputs).T) @ x
        return slopes[None, :, :, None]
    g, calls = step.g, len(step.g)
    if outputs > _DIRECTIONS:
        g = (mix @ g.reshape(calls, groups, outputs, -1)).reshape(calls, -1, *g.shape[2:])
    windows = conv_windows(step.node, step.inputs[1], step.x, step.y)
    if layer.operator.scatters:
        pairs = ((part, step.x) for part in windows.gathered(g))
    else:
        x = step.x - mean.reshape(-1, *[1] * (step.x.ndim - 2))
        pairs = ((g, part) for part in windows.gathered(x))
    shape = calls, groups, -1, math.prod((step.x if layer.operator.scatters else step.y).shape[2:])
    by_tap = [(a.reshape(shape) @ b.reshape(shape).mT).sum(0) for a, b in pairs]
    return np.stack(by_tap, -1)
