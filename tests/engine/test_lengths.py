"""One plan serves a text of any length, with the bits of a plan for that length."""

import numpy as np
import pytest

from qtool.engine.lengths import stage
from qtool.engine.region import Region
from qtool.errors import QtoolError
from tests.engine.decoders import Text
from tests.engine.models import floats, open_session, oracle, parse, scales, sqnr_db, weights
from tests.kernels.backends import needs_native

WIDTH = 32


def length_of(op):
    return op("Gather", op("Shape", "ids"), 1)


def counted(op):
    return op("Range", 0, length_of(op), 1)


def padding(op):
    return op("Unsqueeze", op("Mul", op("Sub", 1.0, op("Cast", "mask", to_=1)), -1e30), [1, 2])


def causal(op):
    age = op("Sub", op("Unsqueeze", counted(op), [1]), counted(op))
    return op("Add", padding(op), op("Where", op("Less", age, 0), -1e30, 0.0))


def gathered(op):
    """As recent versions of Transformers spell it."""
    flat = op("Flatten", op("Cast", "mask", to_=9), axis=2)
    keys = op("Reshape", op("Gather", flat, counted(op)), [1, 1, 1, -1])
    square = op("Expand", keys, op("Mul", op("Shape", op("Unsqueeze", "ids", [0, 3])), 1))
    return op(
        "Where", op("Slice", square, [0], op("Unsqueeze", length_of(op), [0]), [3]), 0.0, -1e30
    )


def layer(op, x):
    codes = op("QuantizeLinear", x, 0.03, np.uint8(128))
    matrix = op("DequantizeLinear", weights(WIDTH, WIDTH, seed=len(op.lines)), scales(WIDTH))
    return op("MatMul", op("DequantizeLinear", codes, 0.03, np.uint8(128)), matrix)


def encoder(*, positions=counted, mask=padding, between=None, head=None, table=512):
    op = Text()
    x = op(
        "Add",
        op("Gather", floats(20, WIDTH), "ids"),
        op("Gather", floats(table, WIDTH), positions(op)),
    )
    for _ in range(2):
        q, k, v = (
            op("Transpose", op("Reshape", layer(op, x), [0, 0, 2, -1]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        mix = op("MatMul", op("Softmax", op("Add", op("MatMul", q, k), mask(op))), v)
        mix = op("Reshape", op("Transpose", mix, perm=[0, 2, 1, 3]), [0, 0, -1])
        x = op("LayerNormalization", op("Add", x, layer(op, mix)), 1 + floats(WIDTH) / 8)
        x = between(op, x) if between else x
    op("Identity", head(op, x) if head else x, to=["y"])
    text = f"(int64[b, n] ids, int64[b, n] mask) => (float[] y) {{ {' '.join(op.lines)} }}"
    return parse(text, 18, **op.constants)


def text(length):
    rng = np.random.default_rng(length)
    mask = np.arange(length) <= length * 3 // 4
    return {"ids": rng.integers(0, 20, (1, length)), "mask": mask[None].astype(np.int64)}


ONE_PLAN = {
    "padding mask": {},
    "causal mask": {"mask": causal},
    "gathered mask": {"mask": gathered},
    "short table": {"table": 100},
    "positions from the mask": {"positions": lambda op: op("CumSum", "mask", 1)},
    "first token": {"head": lambda op, x: layer(op, op("Gather", x, 0, axis=1))},
}
WITH_A_REST = {
    "mean": {"head": lambda op, x: layer(op, op("ReduceMean", x, [1]))},
    "last token": {"head": lambda op, x: op("Gather", x, -1, axis=1)},
    "length": {"head": lambda op, x: op("Div", x, op("Cast", length_of(op), to_=1))},
    "softmax of tokens": {"head": lambda op, x: op("Softmax", x, axis=1)},
}
PLANNED_EACH_TIME = {
    "positions from the end": {"positions": lambda op: op("Sub", length_of(op), counted(op))},
    "reversed": {"between": lambda op, x: op("Slice", x, [-1], [-(2**40)], [1], [-1])},
    "centred": {"between": lambda op, x: op("Sub", x, op("ReduceMean", x, [1]))},
}
KINDS = ONE_PLAN | WITH_A_REST | PLANNED_EACH_TIME


@pytest.mark.parametrize("backend", ["reference", pytest.param("native", marks=needs_native)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_length_gets_the_bits_and_the_count_of_its_own_plan(kind, backend, monkeypatch):
    model, lengths = encoder(**KINDS[kind]), (9, 40, 2, 9, 17)
    with monkeypatch.context() as patch:
        patch.setattr(stage, "_CALLS_BEFORE_OWN_PLAN", 0)
        exact = open_session(model, backend=backend)
        expected = [exact.run(text(length))["y"] for length in lengths]
    assert sqnr_db(oracle(model, text(9))["y"], expected[0]) > 30
    session, lower, lowered = open_session(model, backend=backend), Region.lower, []
    monkeypatch.setattr(
        Region, "lower", lambda *given: lowered.append(lower(*given)) or lowered[-1]
    )
    for length, result in zip(lengths, expected, strict=True):
        np.testing.assert_array_equal(session.run(text(length))["y"], result, strict=True)
    assert set(session.coverage().layers) == set(exact.coverage().layers)
    kernels = {step.kernel for plan in lowered for step in plan.steps}
    assert bool(lowered) == (kind not in ONE_PLAN)
    assert ("attention" in kernels) == (kind in PLANNED_EACH_TIME)


def test_texts_past_the_capacity_still_run_or_fail_as_they_should():
    model = encoder(table=40)
    session = open_session(model)
    for length in (31, 32, 40, 1):
        assert sqnr_db(oracle(model, text(length))["y"], session.run(text(length))["y"]) > 30
    with pytest.raises(QtoolError):
        session.run(text(41))
    with pytest.raises(QtoolError):
        session.run({**text(5), "ids": np.full((1, 5), 20)})


def test_a_length_that_keeps_coming_gives_the_same_bits(monkeypatch):
    monkeypatch.setattr(stage, "_CALLS_BEFORE_OWN_PLAN", 5)
    session = open_session(encoder())
    first, *others = (session.run(text(12))["y"] for _ in range(12))
    np.testing.assert_array_equal(others, [first] * 11)
