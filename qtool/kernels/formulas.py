"""Chains of elementwise float32 operations, which one kernel does in one pass."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from qtool.errors import QtoolError
from qtool.kernels import checks
from qtool.kernels.specs import Array, Quant

Operation = Literal["add", "subtract", "multiply", "divide", "raise", "lower", "sigmoid"]

MOST_VALUES = 40
"""Operands, terms and results together."""


class Term(NamedTuple):
    """A value is a term's position from 0, or an operand's as -1, -2 and so on.

    "raise" is `b if b > a else a`, and "lower" is `b if b < a else a`. "sigmoid" ignores `b`.
    """

    operation: Operation
    a: int
    b: int = -1


class Result(NamedTuple):
    value: int
    codes: Quant | None = None
    """To round it and add this zero point. The scale is not applied."""


class Formula(NamedTuple):
    """An operand of 8-bit codes stands for those whole numbers."""

    terms: tuple[Term, ...]
    results: tuple[Result, ...]

    def check(self, operands: Sequence[Array | None], outs: Sequence[Array]) -> None:
        count = len(operands)
        reads = [(x, at) for at, term in enumerate(self.terms) for x in (term.a, term.b)]
        reads += [(result.value, len(self.terms)) for result in self.results]
        fits = 0 < len(outs) == len(self.results) and all(-count <= x < at for x, at in reads)
        if not fits or count + len(self.terms) + len(outs) > MOST_VALUES:
            raise QtoolError("The formula is too long, or does not fit its operands and results.")
        for operand in (x for x in operands if x is not None):
            checks.expect_type("operand", operand, np.float32, np.uint8, np.int8)
        for out, (_, codes) in zip(outs, self.results, strict=True):
            checks.expect("output", out, outs[0].shape, codes.dtype if codes else np.float32)
