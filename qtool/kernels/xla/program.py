"""Consecutive kernels as one XLA computation, so that what passes between them stays there."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from qtool.errors import QtoolError, brief
from qtool.kernels.specs import Array
from qtool.kernels.xla.memory import Contribution, find_sources

# Stops XLA from recomputing a whole chain of kernels inside each of its readers.
_barrier: Callable[[Any], Any] = jax.lax.optimization_barrier


@dataclass(frozen=True, eq=False)
class Op:
    """`outputs = function(*inputs, *weights)`. Absent inputs and outputs are None."""

    device: Any
    function: Callable[..., Sequence[jax.Array | None]]
    inputs: Sequence[Array | None]
    outputs: Sequence[Array | None]
    weights: Sequence[jax.Array] = ()

    def __call__(self) -> None:
        self._alone()

    @functools.cached_property
    def _alone(self) -> "Computation":
        return Computation([self], [1])


class Computation:
    def __init__(self, ops: Sequence[Op], last_readers: Sequence[int]) -> None:
        """An op's outputs return to the host if its last reader is past the end of `ops`."""
        self._device, self._weights = ops[0].device, [list(op.weights) for op in ops]
        self._uploads: dict[int, Array] = {}
        self._downloads: list[tuple[int, Array]] = []
        self._steps: list[tuple[Callable[..., Any], list[list[Contribution]], list[int]]] = []
        self._slots = itertools.count()
        live: list[tuple[int, int, Array]] = []
        for index, (op, last) in enumerate(zip(ops, last_readers, strict=True)):
            live = [entry for entry in live if entry[0] >= index]
            writes = [(slot, array) for _, slot, array in live]
            sources = [[] if x is None else self._sources(x, writes) for x in op.inputs]
            slots = [next(self._slots) for _ in op.outputs]
            self._steps.append((op.function, sources, slots))
            made = [(s, out) for s, out in zip(slots, op.outputs, strict=True) if out is not None]
            live += [(last, slot, out) for slot, out in made]
            self._downloads += made if last >= len(ops) else []
        self._compiled = jax.jit(self._trace)

    def __call__(self) -> None:
        try:
            with jax.enable_x64(True), jax.default_device(self._device), np.errstate(all="ignore"):
                # Copies: on the CPU a result may share its input's memory, which is written below.
                uploads = {slot: array.copy() for slot, array in self._uploads.items()}
                results = jax.device_get(self._compiled(uploads, self._weights))
        except jax.errors.JaxRuntimeError as error:
            raise QtoolError(
                f"XLA cannot run the model: {brief(error)} "
                "Try a smaller --batch-size, or the native backend."
            ) from error
        for (_, out), result in zip(self._downloads, results, strict=True):
            np.copyto(out, result, casting="no")

    def _sources(self, read: Array, writes: Sequence[tuple[int, Array]]) -> list[Contribution]:
        sources, covered = find_sources(read, writes)
        if covered:
            return sources
        slot = next(self._slots)
        self._uploads[slot] = read
        return [Contribution(slot, lambda value, _: value), *sources]

    def _trace(self, uploads: dict[int, jax.Array], weights: list[list[jax.Array]]) -> list[Any]:
        values = dict(uploads)

        def read(sources: list[Contribution]) -> jax.Array | None:
            found = None
            for slot, take in sources:
                found = take(values[slot], found)
            return found

        for (function, inputs, slots), own in zip(self._steps, weights, strict=True):
            results = _barrier(function(*map(read, inputs), *own))
            values.update(zip(slots, results, strict=True))
        return [values[slot] for slot, _ in self._downloads]
