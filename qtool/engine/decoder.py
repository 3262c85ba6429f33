"""A language model that reads a text piece by piece, and keeps its cache inside."""

from collections.abc import Sequence

import numpy as np

from qtool.engine.decoding.interface import LOGITS, Interface
from qtool.engine.decoding.outside import OutsideCache
from qtool.engine.decoding.runner import TokenRunner
from qtool.engine.session import Session
from qtool.errors import QtoolError, brief
from qtool.files import StrPath
from qtool.graph.load import ModelFile
from qtool.signature import Array


class Decoder:
    """Holds one text, so one thread uses it at a time."""

    length: int
    """The number of tokens read since the last `reset`."""
    fallback: str | None
    """Why the cache cannot stay in place, if so. The results are then right but slower."""

    def __init__(
        self,
        folder: StrPath | ModelFile,
        threads: int | None = None,
        backend: str | None = None,
        *,
        device: str | None = None,
        op_libraries: Sequence[StrPath] = (),
    ) -> None:
        session = Session(folder, threads, backend, device=device, op_libraries=op_libraries)
        self.backend, self.isa, self.threads = session.backend, session.isa, session.threads
        interface = Interface.of(session.inputs, session.outputs)
        self._outside = OutsideCache(session.run, interface, session.files[0])
        plans = session.decoder_plans
        self.fallback = plans if isinstance(plans, str) else None
        self._runner = None if isinstance(plans, str) else TokenRunner(plans)
        shape = next(spec.shape for spec in session.outputs if spec.name == LOGITS) or (None,)
        if self._runner:
            shape = self._runner.plans.single.head.outputs[LOGITS].shape
        self._vocabulary = shape[-1] if isinstance(shape[-1], int) else np.iinfo(np.int64).max
        self.reset()

    def reset(self) -> None:
        """Begin a new text."""
        self.length = 0
        self._outside.start()

    def feed(self, ids: Sequence[int] | Array) -> Array:
        """Read more tokens, and give the logits after the last, as [1, vocabulary].

        After an error the text is as it was before the call.
        """
        tokens, runner = self._checked(ids), self._runner
        end = self.length + len(tokens)
        if runner is None or end > runner.plans.longest:
            if runner and 0 < self.length <= runner.plans.longest:
                self._hand_over(runner)
            logits = self._outside.last_logits(tokens, self.length)
        else:
            try:
                logits = runner.last_logits(tokens, self.length)
            except IndexError as error:
                raise QtoolError(
                    f"The model cannot read a text of {end} tokens: {brief(error)}"
                ) from error
        self.length = end
        return logits

    def bytes_read(self, length: int) -> int | None:
        """The weights and the cache that one token reads in a text of this length, if known."""
        return self._runner.plans.bytes_read(length) if self._runner else None

    def _checked(self, ids: Sequence[int] | Array) -> Array:
        try:
            tokens = np.asarray(ids)
        except ValueError:
            tokens = np.zeros(0)
        if tokens.ndim != 1 or not tokens.size or tokens.dtype.kind not in "iu":
            raise QtoolError("Give the decoder a flat list of one or more token ids.")
        if (outside := tokens[(tokens < 0) | (tokens >= self._vocabulary)]).size:
            raise QtoolError(f"The token id {outside[0]} is not in the model's vocabulary.")
        return tokens

    def _hand_over(self, runner: TokenRunner) -> None:
        pasts = {
            name: part[None].copy()
            for names, cache in runner.caches.items()
            for name, part in zip(names, cache.read(0, self.length), strict=True)
        }
        self._outside.start(self.length, pasts)
