"""`qtool run`."""

from pathlib import Path
from typing import Any

import click

from qtool.cli import console
from qtool.cli.options import PATH, examples, options_from
from qtool.data.options import DataOptions
from qtool.evaluation.options import EngineOptions

USUAL = ("data", "output", "preset", "tokenizer", "threads")


@click.command(
    epilog=examples(
        "qtool run model.int8.onnx --data samples.npz -o outputs.npz",
        "qtool run decoder.int8.onnx --data calls/ --feeds -o results/",
    )
)
@click.argument("model", type=PATH)
@click.option("--data", type=PATH, required=True, metavar="PATH", help="The samples.")
@click.option(
    "-o",
    "--output",
    type=PATH,
    required=True,
    metavar="PATH",
    help="An .npz of outputs by name, with samples on axis 0; or a folder, for one file a call.",
)
@options_from(EngineOptions, DataOptions)
def command(output: Path, **given: Any) -> None:
    """Run a model on qtool's int8 kernels and save its outputs."""
    from qtool.api.run import run_on_data
    from qtool.report.wording import percent, plural

    saved = run_on_data(output=output, **given)
    session = saved.session
    console.out.print(f"Wrote {plural(saved.samples, 'sample')} to {output}", soft_wrap=True)
    for spec in saved.outputs:
        console.out.print(f"  {spec}", soft_wrap=True)
    console.out.print(
        f"{percent(session.coverage().int8_mac_fraction)} of multiply-accumulates ran in int8, "
        f"on the {session.backend} backend ({session.isa})."
    )
