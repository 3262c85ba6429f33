"""What planning reads for the NPU: the model in its form, and the calibration under its names."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np
import onnx_ir as ir

from qtool.calibration.record import Calibration
from qtool.calibration.sensitivity import Kind
from qtool.calibration.sites import after_clamp, inner_name
from qtool.calibration.tokens import padded_name, peaks_name, typical_name
from qtool.graph.edit import Editor
from qtool.graph.layers import find_layers
from qtool.graph.npu.form import NpuForm, npu_form
from qtool.graph.npu.masks import Masked, soften_masks
from qtool.graph.npu.static_shapes import Shapes
from qtool.graph.npu.support import keeps_codes
from qtool.graph.query import is_static, operand, producer, sizes_of, sole_consumer
from qtool.quantization.context import PlanningContext
from qtool.quantization.distribution import Distribution
from qtool.quantization.plan import ChannelMap
from qtool.quantization.ranges import Range, full_range

HEADROOM = 2.0
# On the simulator's older NPU, a 16-bit layer errs by several of its result's steps.
_HEADROOM_OF_SUMS = 1.25


@dataclass(eq=False)
class NpuContext(PlanningContext):
    masked: dict[ir.Value, Masked] = field(default_factory=dict)
    """The tensors that hold an attention mask. Their statistics are of the earlier mask."""

    @classmethod
    def of(cls, context: PlanningContext, shapes: Shapes) -> "NpuContext":
        assert context.calibration is not None
        calibration = _with_inner_tensors(context.calibration)

        def has_channels(value: ir.Value) -> bool:
            statistics = calibration.tensors.get(str(value.name))
            return statistics is not None and statistics.axis == 1 - len(sizes_of(value))

        form = npu_form(context.model, shapes, has_channels)
        _follow(calibration, form)
        made, editor = cls(form.model, calibration, context.options), Editor(form.model)
        made.masked = soften_masks(editor, made.seen_range)
        editor.tidy()
        return made

    def observed(self, value: ir.Value) -> ir.Value:
        """The tensor itself, or else the last one with statistics whose values it only moves."""
        while not self.elements(value) and (node := value.producer()) and keeps_codes(node):
            value = operand(node, 0)
        return value

    def seen(self, value: ir.Value) -> Distribution | None:
        return self.distribution(self.observed(value))

    def roomy_range(self, value: ir.Value, channel_map: ChannelMap | None) -> Range:
        """For 16 bits, which have room for padding tokens too, and for values yet unseen."""
        value = self.observed(value)
        name, room = str(value.name), _HEADROOM_OF_SUMS if value in self._sums else HEADROOM
        known = filter(None, map(self._named, (name, padded_name(name))))
        lows, highs = zip(
            *(full_range(seen.rescaled_by(channel_map)) for seen in known), strict=True
        )
        return room * min(lows), room * max(highs)

    def seen_range(self, value: ir.Value) -> Range | None:
        seen = self.seen(value)
        return None if seen is None else (float(seen.low.min()), float(seen.high.max()))

    @cached_property
    def _sums(self) -> set[ir.Value]:
        return {after_clamp(layer.output) for layer in self.layers}


def _with_inner_tensors(calibration: Calibration) -> Calibration:
    """A copy in which those have their plain names."""
    suffix, measured = inner_name(""), calibration.sensitivities
    tensors = {name.removesuffix(suffix): x for name, x in calibration.tensors.items()}
    arrays = {(kind, name.removesuffix(suffix)): x for (kind, name), x in measured.arrays.items()}
    return replace(calibration, tensors=tensors, sensitivities=replace(measured, arrays=arrays))


def _flattened_rows(model: ir.Model) -> Iterator[tuple[str, str]]:
    """Tensors that are only reshaped for a Gemm, with its input, whose channels were observed."""
    for layer in find_layers(model):
        reshape = producer(layer.input, "Reshape") if layer.reads_rows else None
        source = operand(reshape, 0) if reshape else None
        is_own = source and sole_consumer(source) and is_static(source)
        if source and is_own and sizes_of(source)[-1:] == (layer.inputs,):
            yield str(source.name), str(layer.input.name)


def _follow(calibration: Calibration, form: NpuForm) -> None:
    """In place: describe the tensors and layers that the NPU's form has added or changed."""
    tensors, arrays = calibration.tensors, calibration.sensitivities.arrays
    for new, old in (*form.twins.items(), *_flattened_rows(form.model)):
        for named in (str, padded_name, peaks_name, typical_name):
            if named(old) in tensors:
                tensors[named(new)] = tensors[named(old)]
        if ("tensor", old) in arrays:
            arrays["tensor", new] = arrays["tensor", old]
    for layer, (gain, result) in form.scalings.items():
        if (of_result := arrays.get(("tensor", result or ""))) is not None:
            arrays["input", layer] = arrays["output", layer] = of_result
        powers = np.maximum(gain**2, 1e-30)
        for kind, factor in (("input", powers), ("variance", 1 / powers)):
            if (key := (cast(Kind, kind), layer)) in arrays and arrays[key].shape[1] == len(gain):
                arrays[key] = arrays[key] * factor
