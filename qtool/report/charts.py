"""The figures of the HTML page as numbers: positions are percentages of a chart's width."""

import math
from collections import Counter
from dataclasses import dataclass

from qtool.evaluation.results import GateResult
from qtool.measure.error import MAX_SQNR_DB
from qtool.report import wording
from qtool.report.schema import Report, TensorRange
from qtool.report.tables import treatment_name
from qtool.report.wording import percent, quantity

MAX_BARS = 24
MAX_HISTOGRAMS = 96


@dataclass(frozen=True)
class Tile:
    title: str
    value: str
    detail: str


@dataclass(frozen=True)
class Gauge:
    """A gate's value and interval on a line whose right half is past the limit."""

    value: float
    start: float
    end: float


@dataclass(frozen=True)
class Bar:
    name: str
    kind: str
    length: float
    value: str


@dataclass(frozen=True)
class Histogram:
    tensor: str
    outline: str
    """An SVG path in a box of 100 by 40."""
    clip_start: float
    clip_end: float
    low: str
    high: str
    kept: str
    clipped_width: float


def tiles(report: Report) -> list[Tile]:
    found = []
    if metric := report.metrics.get(report.primary_metric or ""):
        unit = "%" if metric.fraction else ""
        before, after = (quantity(x * metric.scale, unit) for x in (metric.float, metric.quantized))
        found.append(Tile(str(report.primary_metric), after, f"{before} in float"))
    sqnrs = [(o.sqnr_db, name) for name, o in report.outputs.items() if o.sqnr_db is not None]
    if sqnrs:
        db, name = min(sqnrs)
        found.append(Tile("SQNR", quantity(db, "dB"), f"{'lowest, ' * (len(sqnrs) > 1)}of {name}"))
    models = report.models
    size = wording.size(models.quantized.size_bytes)
    found.append(Tile("Size", size, f"{models.size_ratio:.2f} of float"))
    if latency := report.latency:
        speed = f"{quantity(latency.speedup, 'x')} float's speed"
        found.append(Tile("Latency", quantity(latency.quantized_ms, "ms"), speed))
    if latency and (stock_ms := latency.onnxruntime_ms) is not None:
        speed = f"{quantity(latency.float_ms / stock_ms, 'x')} float's speed"
        found.append(Tile("In ONNX Runtime", quantity(stock_ms, "ms"), speed))
    found.append(Tile("In int8", percent(report.coverage.int8_mac_fraction), "of the arithmetic"))
    return found


def gauge(gate: GateResult) -> Gauge:
    sign = 1 if gate.bound == "max" else -1
    past = [sign * (x - gate.limit) for x in (gate.value, *(gate.interval or [gate.value]))]
    reach = max(1.15 * max(map(abs, past)), 0.25 * abs(gate.limit)) or 1
    value, *ends = (50 + 50 * x / reach for x in past)
    return Gauge(value, min(ends), max(ends))


def sensitivity(report: Report) -> list[Bar]:
    """Bars grow with the error's amplitude. Without the layer analysis, they are predicted."""
    planned = report.quantization.layers if report.quantization else []
    measured = [(c.output_sqnr_db, c.name, c.blame or "both") for c in report.layers or ()] or [
        (p.output_sqnr_db, p.name, "both") for p in planned if p.output_sqnr_db is not None
    ]
    worst = sorted(row for row in measured if row[0] < MAX_SQNR_DB)[:MAX_BARS]
    return [
        Bar(name, kind, 100 * 10 ** ((worst[0][0] - db) / 20), quantity(db, "dB"))
        for db, name, kind in worst
    ]


def treatments(report: Report) -> list[Bar]:
    """Shares of the multiply-accumulates, where the plan has them."""
    macs = Counter[str]()
    for layer in report.quantization.layers if report.quantization else ():
        macs[layer.treatment] += layer.macs or 0
    return [
        Bar(treatment_name(kind), kind, 100 * count / macs.total(), percent(count / macs.total()))
        for kind, count in (+macs).most_common()
    ]


def histograms(report: Report) -> list[Histogram]:
    """The most clipped first."""
    ranges = report.quantization.ranges if report.quantization else []
    drawn = [_histogram(r) for r in ranges if any(r.histogram) and r.max > r.min]
    return sorted(drawn, key=lambda each: -round(each.clipped_width))[:MAX_HISTOGRAMS]


def _histogram(seen: TensorRange) -> Histogram:
    low, high = min(seen.min, seen.clip_low), max(seen.max, seen.clip_high)

    def x(value: float) -> float:
        return 100 * (value - low) / (high - low)

    tallest, step = math.log1p(max(seen.histogram)), (seen.max - seen.min) / len(seen.histogram)
    steps = (
        f"V{40 - 38 * math.log1p(count) / tallest:.1f}H{x(seen.min + (index + 1) * step):.1f}"
        for index, count in enumerate(seen.histogram)
    )
    start, end = x(seen.clip_low), x(seen.clip_high)
    return Histogram(
        tensor=seen.tensor,
        outline=f"M{x(seen.min):.1f} 40{''.join(steps)}V40Z",
        clip_start=start,
        clip_end=end,
        low=f"{low:z.3g}",
        high=f"{high:z.3g}",
        kept=f"{seen.clip_low:z.3g} to {seen.clip_high:z.3g}",
        clipped_width=100 - (end - start),
    )
