"""reference/floats.py for XLA.

XLA fuses multiplies with adds, flushes subnormals and divides approximately on a GPU. So a `Real`
is a float64 that holds a float32, and each operation's result is rounded by `single`. That gives
float32's correctly rounded sum, product, quotient and root whatever XLA does.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qtool.kernels.reference import floats
from qtool.kernels.specs import Gelu, LayerNorm

Real: TypeAlias = jax.Array
_LEAST_NORMAL, _LEAST = 2.0**-126, 2.0**-149


def constant(value: Any) -> Real:
    return jnp.asarray(np.asarray(value, np.float32).astype(np.float64))


def widen(x: jax.Array) -> Real:
    bits = x.view(jnp.int32)
    tiny = (bits & 0x7FFFFF).astype(jnp.float64) * jnp.where(bits < 0, -_LEAST, _LEAST)
    return jnp.where(bits & 0x7F800000 == 0, tiny, x.astype(jnp.float64))


def narrow(x: Real) -> jax.Array:
    tiny = (abs(x) / _LEAST).astype(jnp.uint32) | jnp.signbit(x).astype(jnp.uint32) << 31
    bits = x.astype(jnp.float32).view(jnp.uint32)
    return jnp.where(abs(x) < _LEAST_NORMAL, tiny, bits).view(jnp.float32)


def single(x: jax.Array) -> Real:
    normal = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23)
    return jnp.where(abs(x) < _LEAST_NORMAL, jnp.rint(x / _LEAST) * _LEAST, normal)


def fma(a: Real, b: Real, c: Real) -> Real:
    """The float64 sum is rounded to odd, which makes the second rounding right."""
    product = a * b
    total = product + c
    part = total - product
    lost = (product - (total - part)) + (c - part)
    bits = total.view(jnp.int64)
    odd = jnp.where((lost > 0) == (total > 0), bits, bits - 1) | 1
    return single(jnp.where(abs(lost) > 0, odd, bits).view(jnp.float64))


def polynomial(x: Real, coefficients: tuple[float, ...]) -> Real:
    """A loop, since XLA takes seconds to compile the same steps written out."""
    first, rest = jnp.full_like(x, constant(coefficients[0])), constant(coefficients[1:])
    return lax.scan(lambda y, coefficient: (fma(y, x, coefficient), None), first, rest)[0]


def exp2(x: Real) -> Real:
    whole = jnp.rint(x)
    power = ((whole.astype(jnp.int64) + 1023) << 52).view(jnp.float64)
    return jnp.where(x < -125, 0.0, single(polynomial(x - whole, floats.EXP2) * power))


def gelu(x: Real, kind: Gelu) -> Real:
    reach = jnp.fmin(abs(x), constant(floats.GELU_REACH))
    return fma(-reach, exp2(polynomial(reach, floats.GELU_TAIL[kind])), jnp.where(x < 0, 0.0, x))


def sigmoid(x: Real) -> Real:
    tail = exp2(single(abs(x) * constant(-floats.LOG2_E)))
    return single(jnp.where(x < 0, tail, jnp.fmax(tail, 1.0)) / single(tail + 1))


def row_sum(x: Real, *, squares: bool = False) -> Real:
    def add(lanes: Real, part: Real) -> tuple[Real, None]:
        return fma(part, part, lanes) if squares else single(part + lanes), None

    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % floats.LANES)])
    parts = padded.reshape(*x.shape[:-1], padded.shape[-1] // floats.LANES, floats.LANES)
    lanes = lax.scan(add, jnp.zeros((*x.shape[:-1], floats.LANES)), jnp.moveaxis(parts, -2, 0))[0]
    while (half := lanes.shape[-1] // 2) > 0:
        lanes = single(lanes[..., :half] + lanes[..., half:])
    return lanes


def layer_norm(x: Real, spec: LayerNorm) -> Real:
    count = constant(x.shape[-1])
    centred = single(x - single(row_sum(x) / count)) if spec.centred else x
    variance = single(row_sum(centred, squares=True) / count)
    inverse = single(1 / single(jnp.sqrt(single(variance + constant(spec.epsilon)))))
    beta = constant(0 if spec.beta is None else spec.beta)
    return fma(single(centred * inverse), constant(spec.gamma), beta)


def exponentials(x: Real) -> Real:
    most = x.max(axis=-1, keepdims=True, initial=float(floats.LOWEST))
    return exp2(single(single(x - most) * constant(floats.LOG2_E)))


def softmax(x: Real) -> Real:
    weights = exponentials(x)
    return single(weights * single(1 / row_sum(weights)))


def product(a: Real, b: Real) -> Real:
    def add(total: Real, factors: tuple[Real, Real]) -> tuple[Real, None]:
        return fma(factors[0][..., None], factors[1][..., None, :], total), None

    start = jnp.zeros((*a.shape[:-1], b.shape[-1]))
    return lax.scan(add, start, (jnp.moveaxis(a, -1, 0), jnp.moveaxis(b, -2, 0)))[0]


def attention(q: Real, k: Real, v: Real, scale: float, mask: Real | None) -> Real:
    scores = single(product(q, k.swapaxes(2, 3)) * constant(scale))
    weights = exponentials(scores if mask is None else single(scores + mask))
    total = row_sum(weights)
    return single(product(weights, v) * jnp.where(total == 0, 0.0, single(1 / total)))
