"""`qtool run`."""

from pathlib import Path

import click

from qtool.cli import console, options
from qtool.cli.data_options import data_options
from qtool.data.options import DataOptions


@click.command(
    epilog=options.examples(
        "qtool run model.int8.onnx --data samples.npz -o outputs.npz",
        "qtool run decoder.int8.onnx --data calls/ --feeds -o results/",
    )
)
@click.argument("model", type=options.PATH)
@click.option("--data", type=options.PATH, required=True, metavar="PATH", help="The samples.")
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    required=True,
    metavar="PATH",
    help="An .npz of outputs by name, with samples on axis 0; or a folder, for one file a call.",
)
@options.session_options
@data_options
def command(
    model: Path,
    data: Path,
    output: Path,
    batch_size: int | None,
    threads: int | None,
    backend: str | None,
    device: str,
    op_libraries: tuple[Path, ...],
    data_options: DataOptions,
) -> None:
    """Run a model on qtool's int8 kernels and save its outputs."""
    from qtool.api.run import run_on_data
    from qtool.evaluation.options import EvalOptions
    from qtool.report.wording import percent, plural

    running = EvalOptions(
        batch_size=batch_size,
        threads=threads,
        backend=backend,
        device=device,
        op_libraries=op_libraries,
    )
    saved = run_on_data(model, data, output, data_options, running)
    session = saved.session
    console.out.print(f"Wrote {plural(saved.samples, 'sample')} to {output}", soft_wrap=True)
    for spec in saved.outputs:
        console.out.print(f"  {spec}", soft_wrap=True)
    console.out.print(
        f"{percent(session.coverage().int8_mac_fraction)} of multiply-accumulates ran in int8, "
        f"on the {session.backend} backend ({session.isa})."
    )
