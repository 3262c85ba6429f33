"""Formulas as instructions for the compiled kernel, which keeps one running value."""

import functools
from collections.abc import Sequence
from typing import get_args

import numpy as np

from qtool.kernels import checks
from qtool.kernels.formulas import Formula, Operation
from qtool.kernels.native import arguments
from qtool.kernels.native.binder import Binder, fold
from qtool.signature import Array

# In the order of Instruction::Operation in csrc/jobs.h.
_NAMES = ("load", "store", *get_args(Operation), "load_codes", "store_codes")
_COMMUTING = ("add", "multiply")


def formula_arguments(
    binder: Binder,
    formula: Formula,
    operands: Sequence[Array | None],
    outs: Sequence[Array],
    cuts: tuple[int, int] | None = None,
) -> arguments.Arguments:
    """An operand that is None is the kernel's own result. `cuts` give its three axes."""
    shape, first_out = outs[0].shape, len(operands)
    given = {
        i: checks.broadcast("operand", x, shape) for i, x in enumerate(operands) if x is not None
    }
    cuts = cuts or _best_cuts([*given.values(), *outs])
    found: arguments.Arguments = {
        f"s{i}": binder.strided(x, cuts, writes=False) for i, x in given.items()
    }
    for slot, (out, (_, codes)) in enumerate(zip(outs, formula.results, strict=True), first_out):
        found[f"s{slot}"] = binder.strided(out, cuts, writes=True)
        found[f"c{slot}"] = codes and arguments.codes(codes)
    code = _compile(
        Formula(formula.terms, tuple(x._replace(codes=None) for x in formula.results)),
        tuple(x is not None and x.dtype != np.float32 for x in (*operands, *outs)),
    )
    sizes = dict(zip(("matrices", "rows", "columns"), found[f"s{first_out}"].shape, strict=True))
    slots = max(int(code[:, 1].max()) + 1, first_out + len(outs))
    return {**found, **sizes, "slots": slots, "code": code, "length": len(code)}


def _best_cuts(arrays: Sequence[Array]) -> tuple[int, int]:
    """Those with the longest rows that need no copy."""
    last = max(arrays[0].ndim - 1, 0)
    pairs = ((first, second) for second in range(last + 1) for first in range(second + 1))
    fitting = (cuts for cuts in pairs if all(fold(x, *cuts) is not None for x in arrays))
    return next(fitting, (1, last))


@functools.lru_cache(maxsize=256)
def _compile(formula: Formula, holds_codes: tuple[bool, ...]) -> Array:
    """The slots are the operands, then the results, then any values that must be put aside."""
    first_out = len(holds_codes) - len(formula.results)
    wanted: list[tuple[str, int]] = []  # with values in place of slots
    running: int | None = None

    def run_on(value: int) -> None:
        nonlocal running
        wanted.extend([("load", value)] * (value != running))
        running = value

    def write_results(value: int) -> None:
        for slot, result in enumerate(formula.results, first_out):
            if result.value == value:
                run_on(value)
                wanted.append(("store_codes" if holds_codes[slot] else "write", slot))

    for place in range(first_out):
        write_results(-1 - place)
    for place, (operation, a, b) in enumerate(formula.terms):
        if b == running and operation in _COMMUTING:
            a, b = b, a
        if operation != "sigmoid" and b < 0 and holds_codes[-1 - b]:
            run_on(b)
            wanted.append(("keep", b))
        run_on(a)
        wanted += [(operation, b), ("keep", place)]
        running = place
        write_results(place)

    uses = (
        (name, x) for name, x in wanted if name not in ("keep", "write", "store_codes", "sigmoid")
    )
    kept = {x for name, x in uses if x >= 0 or (holds_codes[-1 - x] and name != "load")}
    aside = {value: slot for slot, value in enumerate(sorted(kept), len(holds_codes))}
    code = []
    for name, value in wanted:
        if name in ("write", "store_codes", "sigmoid"):
            code.append((name.replace("write", "store"), 0 if name == "sigmoid" else value))
        elif name == "load" and value < 0:
            code.append(("load_codes" if holds_codes[-1 - value] else name, -1 - value))
        elif name != "keep" or value in aside:
            code.append((name.replace("keep", "store"), aside.get(value, -1 - value)))
    return np.array([(_NAMES.index(name), slot) for name, slot in code], np.uint8)
