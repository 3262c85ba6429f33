"""What is decided for the NPU, as a CPU shows it."""

import itertools

import numpy as np
import onnx
import pytest

from qtool import QtoolError
from qtool.quantization.search.cut import cheapest_set
from tests.engine.models import sqnr_db
from tests.npu.kit import planned
from tests.quantization.kinds import KINDS, SAME, images, tokens
from tests.quantization.kit import kernel, matrix, normal


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_is_the_best_of_all_sets(seed):
    random = np.random.default_rng(seed)
    gains = random.normal(size=7)
    links = [(*random.choice(7, 2, replace=False).tolist(), random.random()) for _ in range(12)]

    def worth(chosen):
        left = sum(cost for a, b, cost in links if a in chosen and b not in chosen)
        return sum(gains[n] for n in chosen) - left

    every = (set(x) for size in range(8) for x in itertools.combinations(range(7), size))
    assert worth(cheapest_set(gains.tolist(), links)) == pytest.approx(max(map(worth, every)))


def test_auto_widens_only_what_pays(tmp_path):
    # The small differences of two large results are all that reaches the output.
    body = f"""a = Conv{SAME}(x, W) r = Relu(a) b = Conv{SAME}(r, V) p = GlobalAveragePool(b)
        c = Conv(p, U) d = Conv(p, nearly_U) y = Sub(c, d)"""
    base = np.eye(8, dtype=np.float32)[..., None, None]
    model, data = images(body, "N,8,1,1", U=base, nearly_U=base + 0.02 * kernel(8, 8, 1, 1))
    narrow, mixed, wide = (planned(tmp_path, model, data, bits) for bits in ("8", "auto", "16"))
    assert (narrow.placement.eight_bit_fraction, wide.placement.eight_bit_fraction) == (1, 0)
    assert mixed.placement.eight_bit_fraction > 0.5
    assert narrow.sqnrs()["y"] + 8 < wide.sqnrs()["y"] - 2 < mixed.sqnrs()["y"]


def test_a_mask_gets_a_value_that_a_range_can_hold(tmp_path):
    result = planned(tmp_path, *KINDS["attention_under_infinite_masks"](), "8")
    assert result.placement.in_float16 == []
    assert max(tensor.quantizer.scale for tensor in result.plan.tensors.values()) < 1
    assert min(result.sqnrs().values()) > 25


@pytest.mark.parametrize("bits", ["8", "auto"])
def test_scores_that_join_boxes_are_kept(tmp_path, bits):
    body = f"""a = Conv{SAME}(x, W) s = Sigmoid(a) b = Mul(s, pixels) c = Conv{SAME}(x, V)
        p = Sigmoid(c) j = Concat<axis=1>(b, p) y = Transpose<perm=[0,1,3,2]>(j)"""
    result = planned(tmp_path, *images(body, "N,16,6,6", pixels=640.0), bits)
    expected, actual = result.outputs()["y"]
    assert sqnr_db(expected[:, 8:], actual[:, 8:]) > 35
    assert result.placement.fallbacks == []


def test_no_codes_are_spent_where_a_sigmoid_is_flat(tmp_path):
    model, data = images(f"a = Conv{SAME}(x, W) y = Sigmoid(a)", W=40 * kernel(8, 8, 3, 3))
    low, high = planned(tmp_path, model, data, "8").plan.tensors["a"].quantizer.bounds
    assert (low, high) == pytest.approx((-12, 12), abs=0.2)


@pytest.mark.parametrize("curve", ["g = Sigmoid(a) z = Mul(a, g)", "z = HardSwish(a)"])
def test_channels_are_equalised_through_a_gated_activation(tmp_path, curve):
    gains = np.logspace(-1.5, 1.5, 8, dtype=np.float32).reshape(8, 1, 1)
    weights = {"W": kernel(8, 8, 3, 3) * gains[:, None], "V": kernel(8, 8, 3, 3, seed=1) / gains}
    model, data = images(f"a = Conv{SAME}(x, W) {curve} y = Conv{SAME}(z, V)", **weights)
    plain, equalised = (planned(tmp_path, model, data, "8", rescale=x) for x in (False, True))
    assert len(equalised.plan.gates) == 1
    assert equalised.sqnrs()["y"] > plain.sqnrs()["y"] + 10


def test_the_second_factor_is_narrowed_in_the_file(tmp_path):
    result = planned(tmp_path, *images(f"a = Conv{SAME}(x, W) y = MatMul(a, x)"), "16")
    widths = [x.bits for slot, x in result.plan.operands.items() if "MatMul" in slot.node]
    assert widths == [16, 8]
    assert result.placement.narrowed == []


def test_an_excluded_layer_keeps_its_floats(tmp_path):
    model, data = KINDS["residual_block"]()
    model.graph.node[2].name = "delicate"
    result = planned(tmp_path, model, data, exclude=("delicate",))
    assert "delicate" in result.placement.in_float16
    stored = {tensor.name: tensor for tensor in onnx.load(result.path).graph.initializer}
    assert stored["U"].data_type == onnx.TensorProto.FLOAT


def test_values_beyond_float16_are_refused(tmp_path):
    model, data = images(f"m = Mul(x, x) p = Add(m, one) l = Log(p) y = Conv{SAME}(l, W)", one=1.0)
    assert planned(tmp_path, model, data, "16").sqnrs()["y"] > 30
    with pytest.raises(QtoolError, match="floats end at 65,504"):
        planned(tmp_path, model, {"x": normal(8, 8, 6, 6, std=1000)}, "16")


def test_a_norm_absorbs_the_map_of_flattened_tokens(tmp_path):
    body = (
        "n = LayerNormalization(x, G, B) f = Reshape(n, rows) g = Gemm(f, W) y = Reshape(g, back)"
    )
    gains = np.where(np.arange(32) % 11, 1.0, 60.0)
    constants = {"G": gains, "W": matrix(32, 32) / gains[:, None], "back": [-1, 6, 32]}
    result = planned(tmp_path, *tokens(body, rows=[-1, 32], **constants), "8")
    assert "n" in result.plan.maps
    assert result.sqnrs()["y"] > 30
