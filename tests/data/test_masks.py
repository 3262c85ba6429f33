import pickle

import numpy as np
import onnx
import pytest

import qtool
from qtool.api.data import open_data_for
from qtool.api.merge import merge
from qtool.data.options import DataOptions
from qtool.errors import QtoolError
from qtool.evaluation.options import EvalOptions
from qtool.graph.load import load_model
from tests.data.helpers import opened, spec, written

RNG = np.random.default_rng(0)
REAL = np.arange(20) < RNG.integers(4, 20, (12, 1))
X = RNG.standard_normal((12, 20, 8), np.float32)
CONSTANTS = {
    "W": RNG.standard_normal((8, 8), np.float32) / 4,
    "table": RNG.standard_normal((6, 8), np.float32),
    "big": np.float32(-1e4),
    "one": np.float32(1),
    "first": np.array([1]),
    "last": np.array([2]),
}
ATTENTION = """
    q = MatMul(x, W)  k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(q, k)
    keys = Unsqueeze(hidden, first)  bias = Mul(keys, big)  t = Add(s, bias)
    {} p = Softmax(u)  mixed = MatMul(p, x)  y = Add(mixed, q)
"""
CAUSAL = "size = Shape(t) all = Expand(big, size) future = Trilu(all, step) u = Add(t, future)"
BODIES = {
    "attention": ATTENTION.format("u = Identity(t)"),
    "causal": ATTENTION.format("step = Constant<value_int = 1>() " + CAUSAL),
    "pooled": "h = MatMul(x, W) kept = Mul(h, seen) y = ReduceSum(kept, first)",
    "zeroed": "h = MatMul(x, W) y = Mul(h, seen)",
    "flag": "h = MatMul(x, W) y = Add(h, seen)",
    "fills in": "kept = Mul(x, seen) h = MatMul(kept, W) all = ReduceSum(h, first) y = Add(h, all)",
    "causal flag": "h = Add(x, seen) axis = Constant<value_int = 1>() y = CumSum(h, axis)",
}


def model(folder, body, name, hides, text=False):
    """`hides` is the mask's value that the graph treats as hidden."""
    data = "int64[n,t] input_ids" if text else "float[n,t,8] x"
    proto = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : 17]>
        g ({data}, bool[n,t] {name}) => (float[n,?,8] y) {{
            {"x = Gather(table, input_ids)" if text else ""}
            flags = Cast<to = 1>({name})
            hidden = {"Identity(flags)" if hides else "Sub(one, flags)"}
            shown = Sub(one, hidden)  seen = Unsqueeze(shown, last)
            {BODIES[body]}
        }}"""
    )
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in CONSTANTS.items())
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx"


def read(path, source, **options):
    return open_data_for(load_model(path), source, DataOptions(**options), EvalOptions())


def counted(data):
    masks = [batch.token_mask for batch in data.batches(5)]
    return np.ones_like(REAL) if masks[0] is None else np.concatenate(masks)


@pytest.mark.parametrize("hides", [0, 1])
@pytest.mark.parametrize("name", ["mask", "attention_mask", "flags_in"])
@pytest.mark.parametrize("body", ["attention", "causal", "pooled", "zeroed"])
def test_the_model_tells_which_value_is_padding(tmp_path, body, name, hides):
    data = read(model(tmp_path, body, name, hides), {"x": X, name: hides != REAL})
    np.testing.assert_array_equal(counted(data), REAL)
    part = pickle.loads(pickle.dumps(data.subset([3, 7])))
    np.testing.assert_array_equal(counted(part), REAL[[3, 7]])
    assert f"Padding is where {name!r} is {hides}: running" in part.inferred[0]


@pytest.mark.parametrize("body", ["flag", "causal flag", "fills in"])
def test_every_position_counts_where_no_value_is_padding(tmp_path, body, caplog):
    path, feeds = model(tmp_path, body, "mask", 1), {"x": X, "mask": ~REAL}
    assert counted(read(path, feeds)).all()
    assert "--padding mask=1" in caplog.text
    np.testing.assert_array_equal(counted(read(path, feeds, padding="mask=1")), REAL)


def test_the_usual_name_decides_where_running_cannot(tmp_path):
    path, feeds = model(tmp_path, "flag", "attention_mask", 0), {"x": X, "attention_mask": REAL}
    np.testing.assert_array_equal(counted(read(path, feeds)), REAL)
    assert counted(read(path, feeds, padding="none")).all()
    with pytest.raises(QtoolError, match="no input 'msk'"):
        read(path, feeds, padding="msk=0")


def test_a_sample_is_never_all_padding():
    inputs = [spec("x", "n", 3, 8), spec("attention_mask", "n", 3)]
    feeds = {"x": X[:3, :3], "attention_mask": [[0, 0, 0], [0, 0, -1e4], [1, 1, 0]]}
    assert counted(opened(feeds, inputs)).tolist() == [[1, 1, 1], [1, 1, 1], [1, 1, 0]]


def test_text_fills_a_mask_in_the_models_sense(tmp_path):
    written(tmp_path / "vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ngood")
    written(tmp_path / "tokenizer_config.json", '{"do_lower_case": true}')
    text = written(tmp_path / "d.txt", "good\ngood good\n")
    data = read(model(tmp_path, "attention", "mask", 1, text=True), text, tokenizer=tmp_path)
    batch = next(data.batches(1))
    assert batch.feeds["mask"].tolist() == [[False, False, False, True]]
    assert batch.token_mask.tolist() == [[True, True, True, False]]
    with pytest.raises(QtoolError, match="--padding mask=0 or --padding mask=1"):
        read(model(tmp_path, "flag", "mask", 1, text=True), text, tokenizer=tmp_path)


def test_one_step_and_shards_calibrate_the_same_real_tokens(tmp_path):
    path = model(tmp_path, "attention", "mask", 1)
    feeds = {"x": X * REAL[..., None], "mask": ~REAL}
    assert qtool.calibrate(path, feeds).tensors["x"].counts.sum() == 8 * REAL.sum()
    shards = [tmp_path / f"{index}.calib" for index in (1, 2)]
    for index, shard in enumerate(shards, 1):
        qtool.calibrate(path, feeds, shard, shard=(index, 2))
    merge(shards, tmp_path / "all.calib")
    qtool.quantize(path, tmp_path / "two.onnx", calibration=tmp_path / "all.calib")
    qtool.quantize(path, tmp_path / "one.onnx", data=feeds)
    assert (tmp_path / "one.onnx").read_bytes() == (tmp_path / "two.onnx").read_bytes()
