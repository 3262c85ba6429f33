"""`qtool bench`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from qtool.api.options import BenchOptions
from qtool.cli import console
from qtool.cli.options import PATH, examples, options_from
from qtool.cli.tables import print_table
from qtool.data.options import DataOptions

if TYPE_CHECKING:
    from qtool.api.bench import Benchmark, LayerTime

USUAL = ("data", "shape", "batch_size", "threads", "runtime", "profile")


@click.command(
    epilog=examples(
        "qtool bench model.onnx model.int8.onnx",
        "qtool bench bert.int8.onnx --shape tokens=128 --profile",
        "qtool bench smollm2-int4",
    )
)
@click.argument("models", nargs=-1, required=True, type=PATH, metavar="MODEL...")
@click.option("--data", type=PATH, metavar="PATH", help="Samples. Default: made-up inputs.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
@options_from(BenchOptions, DataOptions)
def command(as_json: bool, **given: Any) -> None:
    """Time models on qtool's engine, ONNX Runtime and OpenVINO, taking turns."""
    from qtool.api.bench import bench

    result = bench(**given)
    if as_json:
        console.print_json(asdict(result))
        return
    for model, layers in result.profiles.items():
        _print_profile(model, layers)
    _print_heading(result)
    (_print_speeds if result.decoders else _print_times)(result)


def _print_heading(result: "Benchmark") -> None:
    from qtool.report.wording import plural

    threads = plural(result.threads, "thread")
    console.out.print(f"{result.cpu}, {threads}, {result.backend} backend ({result.isa})")
    for inputs in dict.fromkeys(map("; ".join, result.inputs.values())):
        console.out.print(f"Inputs: {inputs}", style="dim")


def _print_speeds(result: "Benchmark") -> None:
    from qtool.report.wording import runtime

    rows = [
        (
            entry.model,
            runtime(entry.engine),
            f"{entry.prompt_tokens_per_s:.0f}",
            f"{entry.tokens_per_s:.1f}",
            "" if entry.bandwidth_share is None else f"{entry.bandwidth_share:.0%}",
            f"{entry.load_ms:.0f}",
        )
        for entry in result.decoders
    ]
    print_table(("Model", "Runtime"), ("Prompt tokens/s", "Tokens/s", "Bandwidth", "Load ms"), rows)
    console.out.print(f"Bandwidth is a share of {result.memory_gb_per_s:.1f} GB/s, as measured.")


def _print_times(result: "Benchmark") -> None:
    from qtool.report.wording import runtime

    rows = [
        (
            entry.model,
            runtime(entry.engine),
            _ms(entry.median_ms),
            " - ".join(map(_ms, entry.quartiles_ms)),
            f"{result.entries[0].median_ms / entry.median_ms:.2f}x",
            f"{entry.load_ms:.0f}",
        )
        for entry in result.entries
    ]
    print_table(("Model", "Runtime"), ("Median ms", "Quartiles", "Speed-up", "Load ms"), rows)


def _print_profile(model: str, layers: list["LayerTime"]) -> None:
    total = sum(layer.ms for layer in layers) or 1.0
    kernels: dict[str, tuple[float, int]] = {}
    for layer in layers:
        ms, macs = kernels.get(layer.kernel, (0.0, 0))
        kernels[layer.kernel] = ms + layer.ms, macs + layer.macs

    def figures(ms: float, macs: int) -> tuple[str, ...]:
        return f"{ms:.3f}", f"{ms / total:.1%}", f"{macs / ms / 1e6:.1f}" if macs and ms else ""

    console.out.print(model, style="bold")
    numbers = ("ms", "Share", "GMAC/s")
    rows = [(layer.name, layer.kernel, *figures(layer.ms, layer.macs)) for layer in layers]
    print_table(("Layer", "Kernel"), numbers, rows)
    ranked = sorted(kernels.items(), key=lambda item: item[1], reverse=True)
    print_table(("Kernel",), numbers, [(name, *figures(*sums)) for name, sums in ranked])
    console.out.print()


def _ms(value: float) -> str:
    return f"{value:.{3 if value < 1 else 2}f}"
