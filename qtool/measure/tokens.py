"""Which parts of an output stand for padding, and so count toward no error."""

import math

import numpy as np
import onnx_ir as ir

from qtool.data.dataset import Batch
from qtool.signature import Array, Feeds


def token_ids(feeds: Feeds) -> Array | None:
    """The first [samples, tokens] integer input that is not a mask, a type or a position."""
    helpers = ("mask", "type", "position", "segment")
    for name, feed in feeds.items():
        if feed.ndim == 2 and feed.dtype.kind == "i" and not any(w in name for w in helpers):
            return feed
    return None


def token_mask(batch: Batch) -> Array | None:
    ids, mask = token_ids(batch.feeds), batch.token_mask
    if ids is None:
        return mask
    if mask is None:
        return np.ones(ids.shape, bool)
    # Beside a KV cache, the mask also covers the past tokens.
    return mask[:, max(mask.shape[1] - ids.shape[1], 0) :]


def real_token_mask(batch: Batch) -> Array | None:
    """Without the repeats that fill a fixed batch."""
    mask = token_mask(batch)
    return mask if mask is None or batch.whole_call else mask[: batch.count]


def runs_along_tokens(value: ir.Value, output: Array, mask: Array | None) -> bool:
    """Whether axis 1 of an output does."""
    if mask is None or output.shape[:2] != mask.shape:
        return False
    # [samples, classes] can match by accident; one number a token has an open size.
    size = value.shape[1] if value.shape is not None and len(value.shape) == 2 else 0
    return output.ndim > 2 or not (isinstance(size, int) and size >= 0)


def real_rows(output: Array, mask: Array | None, along_tokens: bool) -> Array | None:
    """Which rows of an output are not padding; None when all are."""
    if mask is None or mask.all():
        return None
    if along_tokens and mask.shape == output.shape[:2]:
        return np.repeat(mask.ravel(), math.prod(output.shape[2:-1]))
    if output.ndim == 4 and mask.shape == output.shape[:3:2]:
        return np.repeat(mask, output.shape[1], axis=0).ravel()  # heads, then tokens
    return None


def without_padding(value: ir.Value, output: Array, batch: Batch) -> Array:
    """The numbers that belong to real tokens of real samples."""
    output, mask = batch.real_samples(output), real_token_mask(batch)
    real = real_rows(output, mask, runs_along_tokens(value, output, mask))
    return output if real is None or not output.size else output.reshape(len(real), -1)[real]
