"""Gradients of ONNX Runtime's fused transformer operators, as onnxruntime-genai writes them."""

import math
from typing import Any

import numpy as np

from qtool.calibration.gradients.rules import RULES, Rule, Step
from qtool.signature import Array

_SUM_OUTPUT = 3


def _skip_normalisation(s: Step, index: int) -> Any:
    """Normalises the sum of its first two inputs, and may give that sum too."""
    is_rms = "Simplified" in s.node.op_type
    if index > 1:
        return np.zeros_like(s.inputs[index])
    x = s.inputs[0] + s.inputs[1] + s.optional(3 if is_rms else 4, 0)
    g = s.g * s.inputs[2]
    if not is_rms:
        x, g = x - x.mean(-1, keepdims=True), g - g.mean(-1, keepdims=True)
    factor = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + s.attribute("epsilon", 1e-12))
    x *= factor
    of_sum = s.gradients[_SUM_OUTPUT] if len(s.gradients) > _SUM_OUTPUT else None
    return (g - x * (g * x).mean(-1, keepdims=True)) * factor + (0 if of_sum is None else of_sum)


def _rotated(x: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """The last two axes of `x` are tokens and channels. `cos` and `sin` have a row a token."""
    half = cos.shape[-1]
    a, b = (
        (np.s_[0 : 2 * half : 2], np.s_[1 : 2 * half : 2])
        if interleaved
        else (np.s_[:half], np.s_[half : 2 * half])
    )
    turned = x.copy()
    turned[..., a] = x[..., a] * cos - x[..., b] * sin
    turned[..., b] = x[..., b] * cos + x[..., a] * sin
    return turned


def _rotary_embedding(s: Step, index: int) -> Any:
    if index:
        return np.zeros_like(s.inputs[index])
    positions, tokens = s.inputs[1], s.x.shape[-2]
    places = positions.item() + np.arange(tokens) if positions.size == 1 else positions
    cos, sin = (table[places].reshape(-1, 1, tokens, table.shape[1]) for table in s.inputs[2:4])
    width = s.x.shape[-1] // (s.attribute("num_heads", 0) or s.x.shape[-1] // (2 * cos.shape[-1]))
    g = s.g if s.g.ndim == 4 else _by_head(s.g, width)
    g = _rotated(g, cos, -sin, bool(s.attribute("interleaved", 0)))
    return g if s.g.ndim == 4 else _joined(g)


def _grouped_attention(s: Step, index: int) -> Any:
    """Causal. Keys and values from earlier calls are constants."""
    if index > 2:
        return np.zeros_like(s.inputs[index])
    heads, shared = s.attribute("num_heads"), s.attribute("kv_num_heads")
    (samples, tokens, _), width = s.y.shape, s.y.shape[-1] // heads
    keys, values = (x[:, :, None, : int(s.inputs[6].item())] for x in s.outputs[1:3])
    past, scale = keys.shape[-2] - tokens, s.attribute("scale", 0) or 1 / math.sqrt(width)

    def turned(x: Array, sign: int) -> Array:
        if not s.attribute("do_rotary", 0):
            return x
        cos, sin = (table[past : past + tokens] for table in s.inputs[7:9])
        return _rotated(x, cos, sign * sin, bool(s.attribute("rotary_interleaved", 0)))

    grouped = samples, shared, heads // shared, tokens, width
    queries = turned(_by_head(s.x[..., : heads * width], width), 1).reshape(grouped)
    ages = np.arange(past, past + tokens)[:, None] - np.arange(past + tokens)
    window = s.attribute("local_window_size", -1)
    scores = np.where(
        (ages >= 0) & ((ages <= window) | (window < 0)), queries @ keys.mT * scale, -np.inf
    )
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    g = _by_head(s.g, width).reshape(grouped)
    of_weights = g @ values.mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdims=True)) * scale
    parts = (
        turned((of_scores @ keys).reshape(samples, heads, tokens, width), -1),
        turned((of_scores.mT @ queries).sum(2)[:, :, past:], -1),
        (weights.mT @ g).sum(2)[:, :, past:],
    )
    return _joined(np.concatenate(parts, 1) if s.inputs[1] is None else parts[index])


def _by_head(x: Array, width: int) -> Array:
    return x.reshape(*x.shape[:2], -1, width).swapaxes(1, 2)


def _joined(x: Array) -> Array:
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


def _gelu(s: Step, index: int) -> Any:
    x = s.x + s.optional(1, 0)
    gate = 1 / (1 + np.exp(-(slope := s.attribute("alpha", 1.702)) * x))
    return s.g * gate * (1 + slope * x * (1 - gate))


FUSED_RULES: dict[str, Rule] = {
    **dict.fromkeys(("BiasGelu", "FastGelu", "QuickGelu"), _gelu),
    "Gelu": RULES["Gelu"],
    "GroupQueryAttention": _grouped_attention,
    "RotaryEmbedding": _rotary_embedding,
    "SkipLayerNormalization": _skip_normalisation,
    "SkipSimplifiedLayerNormalization": _skip_normalisation,
}
