"""Float kernels, operation by operation in the order that every native path follows."""

import numpy as np

from qtool.kernels.specs import Array, Gelu, LayerNorm

LANES = 32
LOG2_E = np.float32(1.442695)
LOWEST = np.finfo(np.float32).min
# Minimax fits, highest power first; csrc/drivers/vector_math.h holds the same numbers.
EXP2 = (0.0013264742, 0.009671518, 0.055507336, 0.24022242, 0.693147, 1.0)  # 2**x, |x| <= 0.5
# log2 of the gate at -a, for 0 <= a <= GELU_REACH: the normal distribution, or its tanh form.
GELU_TAIL = {
    "erf": (-2.0502493e-06, 3.0066187e-05, -0.00014245612, -0.0002409171, 0.00719629,
            -0.052585013, -0.45918068, -1.151108, -1.0),
    "tanh": (-2.8044999e-05, 0.00045315147, -0.0024686866, 0.0037688282, 0.0038973002,
             -0.049483806, -0.45972136, -1.1510626, -1.0),
}  # fmt: skip
GELU_REACH = np.float32(6)


def fma(a: Array, b: Array | np.float32, c: Array | np.float32) -> Array:
    """`a * b + c` rounded once, as the instruction does."""
    product = np.multiply(a, b, dtype=np.float64)  # exact
    total = np.array(product + c, ndmin=1, order="C")
    bits = total.view(np.int64)
    # Rounding twice goes wrong only from halfway between two float32s: step off towards the truth.
    doubtful = (bits & 0x0FFFFFFF) == 0
    if doubtful.any():
        p, q = (np.broadcast_to(term, total.shape)[doubtful] for term in (product, c))
        s = total[doubtful]
        virtual = s - p
        lost = (p - (s - virtual)) + (q - virtual)
        bits[doubtful] += np.nan_to_num(np.sign(lost) * np.sign(s)).astype(np.int64)
    return total.astype(np.float32)


def polynomial(x: Array, coefficients: tuple[float, ...]) -> Array:
    y = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        y = fma(y, x, np.float32(coefficient))
    return y


def exp2(x: Array) -> Array:
    """2**x for x <= 0; zero below -125, so never subnormal."""
    magic = np.float32(1.5 * 2**23 + 127)  # leaves rint(x), as a biased exponent, in the low bits
    shifted = x + magic
    power = (shifted.view(np.uint32) << 23).view(np.float32)
    return np.where(x < -125, np.float32(0), polynomial(x - (shifted - magic), EXP2) * power)


def gelu(x: Array, kind: Gelu) -> Array:
    reach = np.fmin(np.abs(x), GELU_REACH)
    tail = exp2(polynomial(reach, GELU_TAIL[kind]))
    return fma(-reach, tail, np.where(x < 0, np.float32(0), x))


def sigmoid(x: Array) -> Array:
    tail = exp2(np.abs(x) * -LOG2_E)
    result: Array = np.fmax(tail, ~(x < 0)) / (tail + np.float32(1))
    return result


def row_sum(x: Array, *, squares: bool = False) -> Array:
    """Thirty-two interleaved running sums, then folded in halves."""
    lanes = np.zeros((*x.shape[:-1], LANES), np.float32)
    for start in range(0, x.shape[-1], LANES):
        part = x[..., start : start + LANES]
        used = lanes[..., : part.shape[-1]]
        used[...] = fma(part, part, used) if squares else part + used
    while (half := lanes.shape[-1] // 2) > 0:
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes


def layer_norm(x: Array, spec: LayerNorm) -> Array:
    count = np.float32(x.shape[-1])
    centred = x - row_sum(x) / count if spec.centred else x
    variance = row_sum(centred, squares=True) / count
    inverse = np.float32(1) / np.sqrt(variance + np.float32(spec.epsilon))
    beta = np.float32(0) if spec.beta is None else np.asarray(spec.beta, np.float32)
    return fma(centred * inverse, np.asarray(spec.gamma, np.float32), beta)


def exponentials(x: Array) -> Array:
    return exp2((x - x.max(axis=-1, keepdims=True, initial=LOWEST)) * LOG2_E)


def softmax(x: Array) -> Array:
    weights = exponentials(x)
    result: Array = weights * (np.float32(1) / row_sum(weights))
    return result


def product(a: Array, b: Array) -> Array:
    """`a @ b` as one chain of fused multiply-adds for each result."""
    total = np.zeros((a.shape[0], b.shape[1]), np.float32)
    for k in range(a.shape[1]):
        total = fma(a[:, k, None], b[k], total)
    return total


def attention(q: Array, k: Array, v: Array, scale: float, mask: Array | None) -> Array:
    out = np.empty((*q.shape[:-1], v.shape[-1]), np.float32)
    offsets = np.broadcast_to(np.float32(0) if mask is None else mask, (*q.shape[:-1], k.shape[2]))
    for head in np.ndindex(q.shape[:2]):
        weights = exponentials(product(q[head], k[head].T) * np.float32(scale) + offsets[head])
        total = row_sum(weights)
        inverse = np.where(total == 0, np.float32(0), np.float32(1) / total)
        out[head] = product(weights, v[head]) * inverse
    return out


def causal_attention(q: Array, k: Array, v: Array, scale: float, window: int) -> Array:
    """`attention` of one head, whose queries belong to the last keys. Hidden keys are skipped."""
    age = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    seen = (age >= 0) & (age < (window or len(k)))
    weights = exponentials(np.where(seen, product(q, k.T) * np.float32(scale), np.float32(-np.inf)))
    total, mix = row_sum(weights), np.zeros((len(q), v.shape[-1]), np.float32)
    for key, value in enumerate(v):
        mix = np.where(seen[:, key, None], fma(weights[:, key, None], value, mix), mix)
    return mix * np.where(total == 0, np.float32(0), np.float32(1) / total)
