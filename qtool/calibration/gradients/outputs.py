"""The outputs whose errors are judged apart, each on its own scale."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qtool.calibration.gradients.output_parts import NextTokens, Part, parts_of
from qtool.calibration.gradients.tape import Gradients, Tensors, is_float_array, noise_like
from qtool.calibration.sensitivity import MOST_OUTPUT_GROUPS
from qtool.data.dataset import Batch
from qtool.measure.tokens import without_padding
from qtool.signature import Array


class JudgedOutputs:
    """In at most four groups. The error of a group is the mean over its parts and the calls.

    A call's error is relative to its own power, so that loud samples hide no quiet ones. It is
    relative to the median power where that is more, since an output may be near zero by chance.
    """

    def __init__(
        self, calls: Sequence[tuple[Batch, dict[ir.Value, Array]]], *, generates: bool = False
    ) -> None:
        self._usual_powers: dict[tuple[ir.Value, Part], float] = {}
        for value in dict.fromkeys(value for _, outputs in calls for value in outputs):
            seen = [_real(value, outputs[value], b) for b, outputs in calls if value in outputs]
            for part in [NextTokens()] if generates else parts_of([x for x, _ in seen]):
                if powers := [power for x, real in seen if (power := _power(part, x, real))]:
                    self._usual_powers[value, part] = float(np.median(powers))
        parts = list(self._usual_powers)
        # The first output is usually the main one, so the first group is the smallest.
        places = np.array_split(range(len(parts))[::-1], min(len(parts), MOST_OUTPUT_GROUPS) or 1)
        self._groups = [[parts[n] for n in group[::-1]] for group in places[::-1] if len(group)]
        self.labels = tuple(
            ", ".join(f"{value.name}{part.label}" for value, part in group)
            for group in self._groups
        )

    def seeds(
        self, group: int, batch: Batch, tensors: Tensors, random: np.random.Generator
    ) -> Gradients:
        """A random direction. The mean square of its gradients is the error."""
        seeds: Gradients = {}
        for value, part in (parts := self._groups[group]):
            if is_float_array(output := tensors[str(value.name)]) and part.fits(output):
                x, real = _real(value, output, batch)
                power = max(_power(part, x, real), self._usual_powers[value, part])
                seed = part.seed(x, noise_like(x, random)) * real * (power * len(parts)) ** -0.5
                seeds[value] = seeds.get(value, 0) + seed.astype(np.float32, copy=False)
        return seeds


def _real(value: ir.Value, output: Array, batch: Batch) -> tuple[Array, Array]:
    """The output with zeros for what is not finite, and where it is finite and not padding."""
    real = np.isfinite(output)
    finite = output if real.all() else np.where(real, output, 0)
    if (
        batch.token_mask is not None and not batch.token_mask.all()
    ) or batch.rows_fed > batch.count:
        counts = np.zeros(output.size, bool)
        counts[without_padding(value, np.arange(output.size).reshape(output.shape), batch)] = True
        real = real & counts.reshape(output.shape)
    return finite, real


def _power(part: Part, x: Array, real: Array) -> float:
    return float(np.square(part.signal(x) * real, dtype=np.float64).sum())
