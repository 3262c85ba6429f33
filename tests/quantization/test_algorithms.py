import numpy as np
import pytest

from qtool.quantization.algorithms.compensation import regularised, round_compensated
from qtool.quantization.algorithms.rounding import round_to_nearest, weight_scales
from qtool.quantization.pairs import can_saturate, pair_positions
from qtool.quantization.targets import CALIBRATED, INT8_WEIGHTS, TARGETS
from tests.engine.models import oracle, parse
from tests.quantization.kinds import KINDS, SAME, images, rows, tokens
from tests.quantization.kit import ALL_INT8, kernel, matrix, normal, planned, quantized

SHAPES = [(1, 5, 8, 1), (1, 4, 3, 9), (2, 3, 5, 4), (3, 2, 1, 9), (1, 2, 7, 1)]

PAIR_SAFE = TARGETS["cpu"].integer_weights


@pytest.mark.parametrize(
    "name",
    [
        "uneven_channels_behind_relu6",
        "uneven_channels_in_the_result",
        "outliers_behind_layer_norm",
        "shifted_norm_that_feeds_a_residual",
    ],
)
def test_rescaling_repairs_uneven_channels_on_new_samples(tmp_path, name):
    model, data = KINDS[name]()
    shape = data["x"].shape[1:]
    data, fresh = {"x": normal(128, *shape, seed=1)}, {"x": normal(64, *shape, seed=2)}
    plain = planned(tmp_path, model, data, ALL_INT8, rescale=False).sqnr_db(fresh)
    assert planned(tmp_path, model, data, ALL_INT8).sqnr_db(fresh) > max(plain + 8, 28)


def test_layer_norm_absorbs_the_smoothing(tmp_path):
    ops = planned(tmp_path, *KINDS["outliers_behind_layer_norm"](), activations="static").ops
    assert (ops["Mul"], ops["Sub"]) == (0, 0)


def test_rescaling_leaves_room_for_channels_that_were_quiet(tmp_path):
    """Each feature fires for a few samples only, so its calibrated maximum means little."""

    def sparse(count, seed):
        return {"x": np.exp(2.2 * normal(count, 256, seed=seed)).clip(0, 200)}

    model = parse("(float[N,256] x) => (float[N,32] y) { y = MatMul(x, W) }", W=matrix(256, 32))
    options = {"activations": "static"}
    plain = quantized(tmp_path, model, sparse(40, 1), rescale=False, **options)
    smoothed = quantized(tmp_path, model, sparse(40, 1), **options)
    assert smoothed.sqnr_db(sparse(200, 2)) > plain.sqnr_db(sparse(200, 2)) - 1


def test_auto_goes_dynamic_only_where_ranges_vary_by_sample(tmp_path):
    model, data = tokens(
        "m = MatMul(x, W) n = LayerNormalization(m, G) y = MatMul(n, V)", G=np.ones(32)
    )
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "T"
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "T"
    loudness = np.logspace(-2, 1, 32, dtype=np.float32).reshape(-1, 1, 1)
    data = {
        "x": np.random.default_rng(0).uniform(-1, 1, (32, 400, 32)).astype(np.float32) * loudness
    }
    assert planned(tmp_path, model, data, ALL_INT8).treatments == ["dynamic", "static"]


def test_bias_correction_removes_the_constant_error(tmp_path):
    model, data = rows("y = MatMul(x, W)")
    data = {"x": normal(200, 32, std=0.2) + 3}

    def offset(**options):
        ((expected, stock, _),) = quantized(
            tmp_path, model, data, rescale=False, **options
        ).outputs()
        return np.abs((stock - expected).mean(0)).mean()

    assert offset() < offset(bias_correction=False) / 10


def test_high_effort_gains_on_correlated_inputs(tmp_path):
    model, _ = images(f"y = Conv{SAME}(x, W)", W=kernel(8, 8, 3, 3) ** 5 * 1e3)

    def smooth(seed):
        return {"x": normal(64, 1, 1, 1, seed=seed) + normal(64, 8, 6, 6, seed=seed, std=0.1)}

    default = quantized(tmp_path, model, smooth(1), per_channel=False).sqnr_db(smooth(2))
    high = quantized(tmp_path, model, smooth(1), per_channel=False, effort="high")
    assert high.sqnr_db(smooth(2)) > default + 2


def test_pairs_follow_both_runtimes():
    # Three inputs and two taps; a position is input * 2 + tap.
    pairs = set(map(tuple, pair_positions((1, 1, 3, 2)).T.tolist()))
    assert pairs == {(0, 2), (4, 1), (3, 5), (1, 3)}
    assert pair_positions((8, 1, 1, 9)).size == 0


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(4))
def test_no_rounding_lets_a_pair_saturate(shape, seed):
    filters = np.abs(normal(*shape, seed=seed)) + 2
    depth = shape[2] * shape[3]
    inputs = normal(shape[0], 50, 1, seed=seed) + normal(shape[0], 50, depth, seed=seed, std=0.05)
    covariance = regularised(inputs.swapaxes(1, 2) @ inputs / 50, 10**6)
    scale = weight_scales(filters, PAIR_SAFE)
    assert not can_saturate(round_to_nearest(filters, scale, INT8_WEIGHTS).codes)
    assert not can_saturate(round_compensated(filters, scale, covariance, PAIR_SAFE).codes)
    full_range = weight_scales(filters, INT8_WEIGHTS, CALIBRATED)
    assert can_saturate(round_to_nearest(filters, full_range, INT8_WEIGHTS).codes)


def test_a_very_deep_filter_cannot_overflow_int32():
    filters = np.ones((1, 1, 200_000, 1), np.float32)
    scale = weight_scales(filters, INT8_WEIGHTS, CALIBRATED)
    assert 255 * round_to_nearest(filters, scale, INT8_WEIGHTS).codes.sum(dtype=np.int64) < 2**30


@pytest.mark.parametrize("effort", ["default", "high"])
def test_bright_inputs_give_the_same_results_with_exact_arithmetic(tmp_path, effort):
    model, data = KINDS["odd_channels_and_multiplier"]()
    data = {"x": 1 - np.abs(data["x"]) / 8}
    result = quantized(tmp_path, model, data, effort=effort)
    ((_, stock, engine),) = result.outputs()
    np.testing.assert_array_equal(stock, oracle(result.model, data, fused=True)["y"])
    np.testing.assert_array_equal(stock, engine)
