"""`qtool calibrate`."""

import dataclasses
import re
from pathlib import Path

import click

from qtool.cli import console
from qtool.cli.data_options import data_options
from qtool.cli.options import (
    PATH,
    cluster_option,
    device_option,
    examples,
    op_library_option,
    threads_option,
)
from qtool.data.options import DataOptions


def _shard(ctx: click.Context, param: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())):
        raise click.BadParameter(f"{text!r} is not of the form I/N, such as 1/4.")
    return int(found[1]), int(found[2])


@click.command(
    epilog=examples(
        "qtool calibrate model.onnx --data calib.npz -o model.calib",
        "qtool calibrate model.onnx --data photos/ --preset imagenet --shard 1/4 -o part1.calib",
    )
)
@click.argument("model", type=PATH)
@click.option("--data", type=PATH, required=True, help="Typical inputs; a hundred usually do.")
@click.option("-o", "--output", type=PATH, required=True, help="The calibration file to write.")
@click.option(
    "--shard",
    metavar="I/N",
    callback=_shard,
    help="Read only part I of N, from 1/N to N/N. `qtool merge` joins the results.",
)
@cluster_option
@threads_option
@device_option
@op_library_option
@data_options
def command(
    model: Path,
    data: Path,
    output: Path,
    shard: tuple[int, int] | None,
    cluster: str | None,
    threads: int | None,
    device: str,
    op_libraries: tuple[Path, ...],
    data_options: DataOptions,
) -> None:
    """Record the ranges of a float model's tensors.

    One calibration serves any number of `qtool quantize` runs, whatever their options.
    """
    from qtool.api.calibrate import calibrate

    fields = dataclasses.fields(data_options)
    options = {field.name: getattr(data_options, field.name) for field in fields if field.init}
    calibration = calibrate(
        model,
        data,
        output,
        shard=shard,
        cluster=cluster,
        threads=threads,
        device=device,
        op_libraries=op_libraries,
        **options,
    )
    console.out.print(
        f"Wrote {output}: {len(calibration.tensors)} tensors over {calibration.samples} samples.",
        soft_wrap=True,
    )
