"""Predictions brought in line with a simulation, where a check has shown them wrong."""

from collections.abc import Iterable, Iterator, Sequence

from qtool.quantization.search.choices import Choice, Group, Reading
from qtool.quantization.sensitivity.simulation import Sensitivity

_MUCH_CLIPPING = 0.01


def corrected(
    chosen: Iterable[tuple[Group, Reading, list[Choice]]], simulated: Sequence[Sensitivity]
) -> Iterator[Group]:
    """`simulated` is what the `chosen` ones really cost."""
    by_name = {found.name: found for found in simulated}
    for group, _, choices in chosen:
        pairs = [(by_name.get(w.name), x) for w, x in zip(group.weights, choices, strict=True)]
        readings = []
        for reading in group.readings:
            rows = zip(reading.choices, pairs, strict=True)
            scaled = [[_scaled(x, found, own) for x in row] for row, (found, own) in rows]
            readings.append(reading._replace(choices=scaled))
        yield group._replace(readings=readings)


def _scaled(choice: Choice, found: Sensitivity | None, chosen: Choice) -> Choice:
    if found is None:
        return choice
    noise, share = 10 ** (-found.output_sqnr_db / 10), _activation_share(found)
    rounding, weights = (
        real / predicted if (predicted := float(each.max())) else 1.0
        for real, each in (
            (noise * share, chosen.rounding_noise),
            (noise * (1 - share), chosen.weight_noise),
        )
    )
    # A range that is found at run time clips nothing, so that part of the surprise is not its own.
    if choice.formats.treatment == "dynamic" and (found.clipping_rate or 0) > _MUCH_CLIPPING:
        rounding = min(rounding, weights)
    return choice._replace(
        rounding_noise=choice.rounding_noise * rounding,
        weight_noise=choice.weight_noise * weights,
    )


def _activation_share(cost: Sensitivity) -> float:
    if cost.weight_sqnr_db is None or cost.activation_sqnr_db is None:
        return 0.0
    return float(1 / (1 + 10 ** ((cost.activation_sqnr_db - cost.weight_sqnr_db) / 10)))
