"""`qtool merge`."""

from pathlib import Path

import click

from qtool.cli import console
from qtool.cli.options import PATH, examples


@click.command(epilog=examples("qtool merge part1.calib part2.calib -o model.calib"))
@click.argument("calibrations", metavar="CALIBRATION...", type=PATH, nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, required=True, help="The calibration file to write.")
def command(calibrations: tuple[Path, ...], output: Path) -> None:
    """Join calibrations of one model, such as shards.

    All the shards of a data set give the same file as one run over it.
    """
    from qtool.api.merge import merge

    merged = merge(calibrations, output)
    console.out.print(
        f"Wrote {output}: {len(merged.tensors)} tensors over {merged.samples} samples.",
        soft_wrap=True,
    )
