"""Writing the search's choices into a plan, each with its reason."""

from collections.abc import Iterable

import onnx_ir as ir

from qtool.calibration.sites import after_clamp
from qtool.graph.layers import Layer, Weight
from qtool.measure.error import sqnr_db
from qtool.quantization.algorithms.norms import apply_map
from qtool.quantization.plan import Plan
from qtool.quantization.search.choices import Choice, Group, Reading
from qtool.quantization.selection import Overrides


def apply_choices(
    plan: Plan,
    chosen: Iterable[tuple[Group, Reading, list[Choice]]],
    overrides: Overrides,
    reasons_for_float: dict[Weight, str],
) -> set[ir.Node]:
    """Gives the nodes between layers that must not round their results."""
    unrounded: set[ir.Node] = set()
    for group, reading, choices in chosen:
        integer = []
        for place, (weight, choice) in enumerate(zip(group.weights, choices, strict=True)):
            wanted, imposed = overrides.get(weight.name, (None, ""))
            reason = _reason(group.readings[0].choices[place][0], choice)
            reason = imposed if imposed and wanted == choice.formats.treatment else reason
            plan.output_noise[weight.slot] = float(choice.noise.max())
            if not isinstance(weight, Layer):
                reasons_for_float[weight] = reason if choice.formats.weights.is_float else ""
                continue
            _apply(plan, weight, reading, choice, reason)
            integer += [weight] * choice.formats.is_integer
            if reading.needs_float and (maker := weight.input.producer()):
                unrounded.add(maker)
        if integer and reading.channel_map is not None:
            # A normalisation would hand the map to the layers that stay float too.
            norm = group.norm if len(integer) == len(choices) else None
            apply_map(plan, integer, reading.channel_map, norm)
    return unrounded


def _apply(plan: Plan, layer: Layer, reading: Reading, choice: Choice, reason: str) -> None:
    planned = plan[layer]
    planned.formats, planned.reason = choice.formats, reason or planned.reason
    if layer.name in plan.byte_inputs and not choice.formats.is_static:
        del plan.byte_inputs[layer.name]
        planned.input_map = planned.input = None
    if choice.formats.is_by_row:
        planned.input = reading.row_quantizer
    planned.rounds_result = choice.result.kind != "float"
    if choice.result.channel_map is not None:
        name = str(after_clamp(layer.output).name)
        plan.maps[name] = planned.output_map = choice.result.channel_map
        plan.restored.add(name)


def _reason(plain: Choice, choice: Choice) -> str:
    """Nothing where the layer is treated as it would be anyway."""
    alone = f"would limit the output to {sqnr_db(1, plain.noise.max()):.0f} dB"
    if choice.formats.treatment == plain.formats.treatment:
        return "calibrated ranges, and a float result" if choice.result.kind == "float" else ""
    if choice.formats.is_integer:
        return f"its range varies: a calibrated one {alone}"
    return f"{'its weights in ' * (not plain.formats.is_integer)}int8 {alone}"
