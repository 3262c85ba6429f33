"""Every choice that a model's layers have, with its predicted noise and its cost."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qtool.calibration.sites import after_clamp
from qtool.graph.layers import Layer, Weight
from qtool.quantization.algorithms.noise import (
    CallNoiseModel,
    NoiseModel,
    Prediction,
    ReadingLayer,
    RowNoiseModel,
)
from qtool.quantization.algorithms.norms import Norm, norm_before
from qtool.quantization.context import PlanningContext
from qtool.quantization.effects import Effects
from qtool.quantization.formats import Format, LayerFormats
from qtool.quantization.plan import ChannelMap, Plan
from qtool.quantization.search.choices import Choice, Cost, Group, Reading, ResultChoice
from qtool.quantization.search.costs import CostModel
from qtool.quantization.search.results import result_choices
from qtool.quantization.selection import Overrides
from qtool.quantization.targets import BY_CALL, BY_ROW

# Relative noise of a well-behaved tensor in 8 bits, where no statistics say better.
_USUAL_NOISE = 1e-4


class _OwnChoices(NamedTuple):
    """What a layer can do however its group reads the input."""

    layer: Layer
    results: list[ResultChoice]
    in_float: list[Choice]


class GroupFinder:
    """`plan` has each layer as far in integers as it can be. `frozen` ones keep their input."""

    def __init__(
        self,
        context: PlanningContext,
        effects: Effects,
        costs: CostModel,
        plan: Plan,
        frozen: Collection[str],
    ) -> None:
        self._context, self._effects, self._costs = context, effects, costs
        self._plan, self._frozen = plan, frozen
        self._nothing = np.zeros(effects.outputs)
        rounds = context.target.quantizes_results
        self._makers = {
            after_clamp(layer.output): layer
            for layer in context.layers
            if rounds and layer.operator.requantizes and plan[layer].formats.is_static
        }

    def groups(self, other_weights: Collection[Weight], saved: Overrides) -> list[Group]:
        """In the order of the model, so that a layer comes before those that read it."""
        return [*map(self._of_layers, self._sharing(saved)), *map(self._of_weight, other_weights)]

    def _sharing(self, saved: Overrides) -> Iterator[list[Layer]]:
        """Integer layers that share an input or a weight, so that each is quantized once."""
        layers, plan = self._context.layers, self._plan
        group_of: dict[object, list[Layer]] = {}
        for layer in (x for x in layers if plan[x].formats.is_integer):
            keys = layer.input, layer.value
            group = list(dict.fromkeys([*(x for k in keys for x in group_of.get(k, ())), layer]))
            for member in group:
                group_of[member.input] = group_of[member.value] = group
        for layer in (x for x in layers if not plan[x].formats.weights.is_float):
            group = group_of[layer.input] if plan[layer].formats.is_integer else [layer]
            kinds = {(x.inputs, x.channel_axis, plan[x].formats.input) for x in group}
            wanted = {saved[x.name][0] for x in group if x.name in saved}
            if len(kinds) > 1 or wanted >= {"static", "dynamic"}:
                yield [layer]
            elif layer is group[0]:
                yield group

    def _of_weight(self, weight: Weight) -> Group:
        stored, rows = self._context.target.other_weights, weight.filters()[0, :, :, 0]
        rows = rows[:: -(-len(rows) // 256)].astype(float)
        steps = np.abs(rows).max(1) / stored.steps_each_way
        error = np.mean(steps**2) / 12 / max(np.mean(rows**2), 1e-30)
        noise = self._effects.of_node(weight.node) * error
        choices = [
            Choice(LayerFormats(stored), self._nothing, noise),
            Choice(LayerFormats(), self._nothing, self._nothing, self._costs.float_weights(weight)),
        ]
        return Group([weight], [Reading([choices])])

    def _of_layers(self, layers: list[Layer]) -> Group:
        context, plan, first = self._context, self._plan, layers[0]
        readers = [ReadingLayer.of(layer, self._effects) for layer in layers]
        own = [self._own_choices(*pair) for pair in zip(layers, readers, strict=True)]
        if not (plan[first].formats.is_integer and all(map(context.input_of, layers))):
            return Group(list(layers), list(self._guessed(layers, own)))
        is_fixed = not context.options.rescale or any(
            plan[x].input_map or x.name in self._frozen for x in layers
        )
        inputs = dict.fromkeys(layer.input for layer in layers)
        norm = norm_before(context, plan, layers) if len(inputs) == 1 else None
        makers = [self._makers[value] for value in inputs if value in self._makers]
        comes_rounded = bool(makers) or any(map(self._costs.is_in_chain, inputs))
        readings = []
        for codes in self._input_formats(layers):
            model = self._model(layers, readers, codes)
            for found, cost in self._maps(model, layers, norm, is_fixed=is_fixed):
                is_static = codes == context.target.activations
                if is_static and first.name in plan.byte_inputs:
                    found = replace(found, rounding=0 * found.rounding)
                if is_static and comes_rounded and not any(cost):
                    readings.append(Reading(self._choices(own, codes, found, comes_rounded=True)))
                cost = cost.plus(self._costs.broken_chain(first.input))
                reading = Reading(
                    self._choices(own, codes, found),
                    None if is_fixed else found.channel_map,
                    model.row_quantizer(found.channel_map),
                    cost.plus(self._costs.rows(layers)) if codes is BY_ROW else cost,
                    needs_float=comes_rounded,
                )
                readings.append(reading)
        return Group(list(layers), readings, norm, makers[0] if len(makers) == 1 else None)

    def _guessed(self, layers: list[Layer], own: list[_OwnChoices]) -> Iterator[Reading]:
        """For an input with no statistics by channel."""
        found = [self._effects.of_layer(layer) for layer in layers]
        noise = np.array([x.input @ x.variance * _USUAL_NOISE for x in found])
        guess = Prediction(ChannelMap.identity(layers[0].inputs), noise, noise)
        for codes in self._input_formats(layers):
            cost = self._costs.rows(layers) if codes is BY_ROW else Cost()
            is_forced = codes == self._plan[layers[0]].formats.input
            yield Reading(self._choices(own, codes, guess), cost=Cost() if is_forced else cost)

    def _input_formats(self, layers: list[Layer]) -> list[Format]:
        """The plan's own comes first."""
        context, own = self._context, self._plan[layers[0]].formats.input
        if own.is_float:
            return [own]
        is_seen = all(context.distribution(layer.input) for layer in layers)
        others = [context.target.activations, BY_ROW] if is_seen else []
        allowed = (x for x in others if all(context.allows(layer, x) for layer in layers))
        return list(dict.fromkeys([own, *allowed]))

    def _model(self, layers: list[Layer], readers: list[ReadingLayer], codes: Format) -> NoiseModel:
        context, roundings = self._context, []
        for layer in layers:
            seen = (context.typical_input_of if codes is BY_ROW else context.input_of)(layer)
            assert seen is not None
            tightness = self._effects.tightness(layer) if codes in (BY_ROW, BY_CALL) else 1
            roundings.append((seen, self._effects.of_layer(layer).input * tightness))
        if codes is BY_CALL and context.calibration:
            return CallNoiseModel(roundings, readers, codes, context.calibration.samples)
        return (RowNoiseModel if codes is BY_ROW else NoiseModel)(roundings, readers, codes)

    def _maps(
        self, model: NoiseModel, layers: list[Layer], norm: Norm | None, *, is_fixed: bool
    ) -> Iterator[tuple[Prediction, Cost]]:
        """A normalisation absorbs a map where it can. Otherwise a Mul and a Sub go in front."""
        first = layers[0]
        rescaled = self._plan[first].input_map
        yield model.predict(rescaled) if rescaled else model.unchanged, Cost()
        if is_fixed:
            return
        muls, subs = norm is None or norm.skips != (), norm is None or norm.skips is None
        yield model.best(), self._costs.input_map(first, muls, 1)
        # Padding is zero in the rescaled tensor, and a stacked weight has no bias to undo a shift.
        if all(x.takes_correction and not x.is_padded for x in layers):
            yield model.best(shift=True), self._costs.input_map(first, muls + subs, 2)

    def _own_choices(self, layer: Layer, reader: ReadingLayer) -> _OwnChoices:
        rescaled, cost = self._plan[layer].input_map, self._costs.weight_only(layer)
        scale = np.ones(layer.inputs) if rescaled is None else rescaled.scale.astype(float)
        nothing, float_cost = self._nothing, cost.plus(self._costs.float_weights(layer))
        in_float = [
            Choice(self._context.formats(layer), nothing, reader.weight_noise(scale), cost),
            Choice(LayerFormats(), nothing, nothing, float_cost),
        ]
        value = after_clamp(layer.output)
        if value not in self._makers:
            return _OwnChoices(layer, [ResultChoice(None)], in_float)
        results = result_choices(self._context, self._effects, self._costs, self._plan, layer)
        readers = [self._context.layer_at.get(node) for node in value.consumers()]
        if readers and all(x and self._plan[x].formats.is_integer for x in readers):
            results = [choice._replace(noise=0.0) for choice in results]  # the readers count it
        return _OwnChoices(layer, results, in_float)

    def _choices(
        self,
        own: list[_OwnChoices],
        codes: Format,
        found: Prediction,
        *,
        comes_rounded: bool = False,
    ) -> list[list[Choice]]:
        rows = []
        for each, rounding, weights in zip(own, found.rounding, found.weights, strict=True):
            formats = self._context.formats(each.layer, codes)
            in_integers = [
                Choice(formats, rounding + x.noise, weights, x.cost, x) for x in each.results
            ]
            in_float = [x._replace(rounding_noise=rounding * comes_rounded) for x in each.in_float]
            rows.append(in_float if codes.is_float else in_integers + in_float)
        return rows
