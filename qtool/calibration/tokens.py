"""Statistics of typical tokens.

Transformers make a few tokens hundreds of times louder than the rest, and then normalise every
token again. Sums over all values describe those few, while the errors of the others matter as much.
"""

import numpy as np

from qtool.signature import Array

_MOST_OVER_MEDIAN = 2.0


def typical_name(name: str) -> str:
    """Under which a calibration keeps a tensor's statistics after `limit_loud_tokens`."""
    return f"{name} (typical tokens)"


def peaks_name(name: str) -> str:
    """Under which it keeps the statistics of each typical token's largest magnitude."""
    return f"{name} (row peaks)"


def padded_name(name: str) -> str:
    """Under which it keeps those of the calls with padding, the padding included."""
    return f"{name} (with padding)"


def row_peaks(rows: Array) -> Array:
    rows = np.atleast_2d(rows)
    peaks: Array = np.maximum(rows.max(-1), -rows.min(-1))
    return peaks.ravel()


@np.errstate(all="ignore")
def limit_loud_tokens(x: Array) -> Array:
    """One call's rows of channels. A row far longer than the median one is scaled down."""
    rows = x.reshape(-1, x.shape[-1] if x.ndim else 1)
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    limit = _MOST_OVER_MEDIAN * np.median(lengths)
    if not 0 < limit < lengths.max():
        return rows
    quieter: Array = rows * (limit / np.maximum(lengths, limit))[:, None]
    return quieter
