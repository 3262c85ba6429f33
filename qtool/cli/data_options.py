"""The options that say how to read `--data`."""

import click

from qtool.cli.options import grouped
from qtool.data.options import DataOptions

data_options = grouped(
    "data_options",
    DataOptions,
    click.option("--samples", type=int, metavar="N", help="Use a seeded subset of N samples."),
    click.option("--seed", type=int, default=0, metavar="N", help="The seed of --samples."),
)
