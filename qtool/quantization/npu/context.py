"""What planning reads for the NPU: the model in its form, and the calibration under its names."""

from dataclasses import dataclass, field, replace

import onnx_ir as ir

from qtool.calibration.record import Calibration
from qtool.calibration.sites import inner_name
from qtool.calibration.tokens import peaks_name, typical_name
from qtool.graph.edit import Editor
from qtool.graph.npu.form import npu_form
from qtool.graph.npu.masks import soften_masks
from qtool.graph.npu.static_shapes import Shapes
from qtool.graph.npu.support import keeps_codes
from qtool.graph.query import operand
from qtool.quantization.context import PlanningContext
from qtool.quantization.distribution import Distribution
from qtool.quantization.ranges import Range


@dataclass(eq=False)
class NpuContext(PlanningContext):
    mask_ranges: dict[ir.Value, Range] = field(default_factory=dict)
    """Of the tensors that hold an attention mask. Their statistics are of the earlier mask."""

    @classmethod
    def of(cls, context: PlanningContext, shapes: Shapes) -> "NpuContext":
        assert context.calibration is not None
        model, twins = npu_form(context.model, shapes)
        made = cls(model, _renamed(context.calibration, twins), context.options)
        editor = Editor(model)
        made.mask_ranges = soften_masks(editor, made.seen_range)
        editor.tidy()
        return made

    def observed(self, value: ir.Value) -> ir.Value:
        """The tensor itself, or else the last one with statistics whose values it only moves."""
        while not self.elements(value) and (node := value.producer()) and keeps_codes(node):
            value = operand(node, 0)
        return value

    def seen(self, value: ir.Value) -> Distribution | None:
        return self.distribution(self.observed(value))

    def seen_range(self, value: ir.Value) -> Range | None:
        seen = self.seen(value)
        return None if seen is None else (float(seen.low.min()), float(seen.high.max()))


def _renamed(calibration: Calibration, twins: dict[str, str]) -> Calibration:
    suffix, measured = inner_name(""), calibration.sensitivities
    tensors = {name.removesuffix(suffix): x for name, x in calibration.tensors.items()}
    arrays = {(kind, name.removesuffix(suffix)): x for (kind, name), x in measured.arrays.items()}
    for new, old in twins.items():
        for named in (str, typical_name, peaks_name):
            if named(old) in tensors:
                tensors[named(new)] = tensors[named(old)]
        if ("tensor", old) in arrays:
            arrays["tensor", new] = arrays["tensor", old]
    return replace(calibration, tensors=tensors, sensitivities=replace(measured, arrays=arrays))
