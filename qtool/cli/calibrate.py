"""`qtool calibrate`."""

from pathlib import Path
from typing import Any

import click

from qtool.api.options import CalibrateOptions
from qtool.cli import console
from qtool.cli.options import PATH, examples, options_from
from qtool.data.options import DataOptions

USUAL = ("data", "output", "preset", "tokenizer", "samples", "shard")


@click.command(
    epilog=examples(
        "qtool calibrate model.onnx --data calib.npz -o model.calib",
        "qtool calibrate model.onnx --data photos/ --preset imagenet --shard 1/4 -o part1.calib",
    )
)
@click.argument("model", type=PATH)
@click.option("--data", type=PATH, required=True, help="Typical inputs; a hundred usually do.")
@click.option("-o", "--output", type=PATH, required=True, help="The calibration file to write.")
@options_from(CalibrateOptions, DataOptions)
def command(output: Path, **given: Any) -> None:
    """Record the ranges of a float model's tensors.

    One calibration serves any number of `qtool quantize` runs, whatever their options.
    """
    from qtool.api.calibrate import calibrate

    calibration = calibrate(output=output, **given)
    console.out.print(
        f"Wrote {output}: {len(calibration.tensors)} tensors over {calibration.samples} samples.",
        soft_wrap=True,
    )
