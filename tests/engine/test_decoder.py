"""`qtool.Decoder`, and sessions of decoders, against ONNX Runtime and the ordinary engine."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import pytest

from qtool import Decoder, QtoolError
from qtool.engine.decoding import runner
from qtool.engine.region import Region
from tests.engine import decoders
from tests.engine.decoders import PASTS, call, expected_logits, fused, spelled_out
from tests.engine.models import SAMPLE_MODELS, floats, open_session, oracle, parse, sqnr_db
from tests.kernels.backends import ISAS, needs_native

FUSABLE = {
    "spelled out": spelled_out,
    "sliding window": partial(spelled_out, window=9),
    "learned positions": partial(spelled_out, learned=True),
    "a float layer": partial(spelled_out, mixing=lambda op, x: op("MatMul", x, floats(64, 64) / 8)),
    "derived from shapes": partial(spelled_out, derived=True),
    "fused": fused,
    "fused, three inputs": partial(fused, packed=False, scale=0.4),
    "fused, interleaved": partial(fused, interleaved=1),
    "fused, sliding window": partial(fused, local_window_size=3),
    "rotary operator": partial(fused, apart=True),
    "rotary operator, interleaved": partial(fused, apart=True, interleaved=1),
}
UNFUSABLE = {
    "not a plain causal": partial(spelled_out, causal=False),
    "neighbouring heads": partial(spelled_out, tiled=True),
    "each token alone": partial(spelled_out, mixing=lambda op, x: op("CumSum", x, 1)),
    "may not treat": partial(
        spelled_out, mixing=lambda op, x: op("Slice", x, [-1], [-(2**40)], [1], [-1])
    ),
    "one result for each": partial(
        spelled_out, mixing=lambda op, x: op("Add", x, op("ReduceMean", x, [1]))
    ),
    "no kernel": partial(spelled_out, mixing=lambda op, x: op("Softplus", x)),
    "an option": partial(fused, softcap=2.0),
}


def pieces(*lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(0, decoders.VOCABULARY, length).tolist() for length in lengths]


@pytest.fixture
def open_decoder(tmp_path):
    def opened(model, **options):
        onnx.save(model, tmp_path / "model.onnx")
        settings = {"model": {"decoder": {"head_size": decoders.WIDTH}}}
        (tmp_path / "genai_config.json").write_text(json.dumps(settings))
        return Decoder(tmp_path, **options)

    return opened


def assert_like_onnx_runtime(decoder, model, text):
    for ids, expected in zip(text, expected_logits(model, text), strict=True):
        logits = decoder.feed(ids)
        assert (logits.shape, logits.dtype) == ((1, decoders.VOCABULARY), np.float32)
        assert sqnr_db(expected, logits) > 30


@pytest.mark.parametrize("kind", FUSABLE)
def test_the_cache_stays_in_place(kind, open_decoder, monkeypatch):
    model = FUSABLE[kind]()
    decoder = open_decoder(model)
    assert decoder.fallback is None
    monkeypatch.delattr(Region, "lower")
    assert_like_onnx_runtime(decoder, model, pieces(7, 1, 1, 30, 1))
    decoder.reset()
    assert_like_onnx_runtime(decoder, model, pieces(1, 2))


@pytest.mark.parametrize("reason", UNFUSABLE)
def test_other_graphs_run_on_the_ordinary_engine(reason, open_decoder):
    model = UNFUSABLE[reason]()
    decoder = open_decoder(model)
    assert reason in decoder.fallback
    assert_like_onnx_runtime(decoder, model, pieces(5, 1, 3))
    decoder.reset()
    assert_like_onnx_runtime(decoder, model, pieces(2))


@needs_native
@pytest.mark.parametrize("kind", ["sliding window", "a float layer", "fused"])
def test_every_path_gives_the_bits_of_the_reference(kind, open_decoder, monkeypatch):
    model, text = FUSABLE[kind](), pieces(35, 1, 1)
    expected = list(map(open_decoder(model, backend="reference").feed, text))
    for isa in ISAS:
        monkeypatch.setenv("QTOOL_ISA", isa)
        decoder = open_decoder(model, backend="native", threads=3)
        np.testing.assert_array_equal(list(map(decoder.feed, text)), expected)


@needs_native
def test_results_do_not_depend_on_how_the_text_is_cut(open_decoder, monkeypatch):
    (text,), model = pieces(230), fused()
    expected = open_decoder(model).feed(text)
    monkeypatch.setattr(runner, "_FIRST_CAPACITY", 32)
    decoder = open_decoder(model)
    for ids in np.split(np.array(text), [1, 30, 31, 32, 33, 100, 229]):
        logits = decoder.feed(ids)
    np.testing.assert_array_equal(logits, expected)


def test_a_text_longer_than_the_checked_mask_moves_to_the_ordinary_engine(open_decoder):
    model = spelled_out(table=40)
    decoder = open_decoder(model)
    assert decoder.fallback is None
    assert_like_onnx_runtime(decoder, model, pieces(31, 1, 1, 4))
    decoder.reset()
    assert_like_onnx_runtime(decoder, model, pieces(35, 1))


def test_a_float_model_without_a_cache_reads_the_text_again(open_decoder):
    model = parse(
        """(int64[1, n] input_ids) => (float[1, n, 50] logits)
        { rows = Gather (table, input_ids) logits = CumSum (rows, axis) }""",
        table=floats(50, 50),
        axis=1,
    )
    decoder = open_decoder(model)
    decoder.feed([3, 4])
    np.testing.assert_allclose(decoder.feed([5])[0], floats(50, 50)[3:6].sum(0), atol=1e-6)


@pytest.mark.parametrize("ids", [[], [[1]], [[1], 2], [1.5], "text", [50], [-1], [0] * 300])
def test_bad_tokens_leave_the_text_as_it_was(ids, open_decoder):
    decoder = open_decoder(fused())
    expected = decoder.feed([1, 2, 3])
    decoder.reset()
    decoder.feed([1, 2])
    with pytest.raises(QtoolError, match="token"):
        decoder.feed(ids)
    np.testing.assert_array_equal(decoder.feed([3]), expected)


def test_a_model_that_is_no_decoder_is_refused():
    with pytest.raises(QtoolError, match="not a decoder"):
        Decoder(SAMPLE_MODELS / "cnn/model.onnx")


@pytest.mark.parametrize("kind", ["spelled out", "fused"])
def test_a_session_plans_nothing_for_a_new_length(kind, monkeypatch):
    model, outputs = FUSABLE[kind](), None
    session = open_session(model)
    monkeypatch.delattr(Region, "lower")
    for ids in pieces(5, 1, 180, 1):
        feeds = call(model, ids, outputs)
        outputs, expected = session.run(feeds), oracle(model, feeds)
        assert list(outputs) == list(expected)
        for name, result in outputs.items():
            assert result.shape == expected[name].shape
            assert result.flags.c_contiguous
            assert sqnr_db(expected[name], result) > 30


def test_a_session_gives_the_bits_and_the_count_of_the_ordinary_engine():
    model = spelled_out(learned=True)
    session, ordinary = open_session(model), open_session(model)
    first, second = pieces(6, 3)
    feeds = call(model, second, oracle(model, call(model, first)))
    outputs = session.run(feeds)
    both = ordinary.run({name: np.concatenate([x, x]) for name, x in feeds.items()})
    for name, result in outputs.items():
        np.testing.assert_array_equal(result, both[name][:1])
    doubled = {layer._replace(macs=2 * layer.macs) for layer in session.coverage().layers}
    assert doubled == set(ordinary.coverage().layers)


@pytest.mark.parametrize("name", ["attention_mask", "position_ids", PASTS[0], PASTS[3]])
def test_a_session_heeds_inputs_that_its_caller_changed(name):
    model = spelled_out()
    session = open_session(model)
    first, second = pieces(4, 2)
    feeds = call(model, second, session.run(call(model, first)))
    usual = session.run(feeds)["logits"]
    feeds[name][:, :1] = 0
    expected = oracle(model, feeds)["logits"]
    assert sqnr_db(expected, usual) < 30 < sqnr_db(expected, session.run(feeds)["logits"])


def test_threads_share_a_session_of_a_decoder():
    model = fused()
    session, calls = open_session(model), [call(model, ids) for ids in pieces(*range(1, 13))]
    expected = [session.run(feeds)["logits"] for feeds in calls]
    with ThreadPoolExecutor(3) as pool:
        for outputs, logits in zip(pool.map(session.run, calls), expected, strict=True):
            np.testing.assert_array_equal(outputs["logits"], logits)


def test_a_cache_that_the_caller_keeps_is_never_written_again():
    model, outputs, kept = fused(), None, []
    session = open_session(model)
    for step, ids in enumerate(pieces(9, *[1] * 12)):
        outputs = session.run(call(model, ids, outputs))
        if step % 3 == 0:
            part = outputs["present.1.key"][0, 1]
            kept.append((part, part.copy()))
    for part, copy in kept:
        np.testing.assert_array_equal(part, copy)
