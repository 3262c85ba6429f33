"""`qtool info`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from qtool.cli import console, options
from qtool.cli.tables import print_table

if TYPE_CHECKING:
    from qtool.api.info import Usability


@click.command(epilog=options.examples("qtool info"))
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def command(as_json: bool) -> None:
    """Show the CPU's features, the kernels in use, and which backends work here."""
    from qtool.api.info import info

    found = info()
    if as_json:
        console.print_json(asdict(found))
        return
    features = "not detected" if found.features is None else ", ".join(found.features)
    lines = {
        "Versions": ", ".join(f"{name} {version}" for name, version in found.versions.items()),
        "System": found.system,
        "CPU": found.cpu,
        "Threads": str(found.threads),
        "Features": features or "none that qtool uses",
        "Compiled paths": ", ".join(found.paths) or "none",
        "Chosen path": found.isa or "none",
        "Default backend": found.backend,
    }
    for label, text in lines.items():
        console.out.print(f"{label + ':':<17}{text}", soft_wrap=True)
    _print_usability("Backend", found.backends)
    _print_usability("Float models", found.float_runtime)
    _print_usability("Other engines", found.engines)


def _print_usability(heading: str, entries: Sequence["Usability"]) -> None:
    rows = [
        (
            entry.name,
            entry.device,
            "yes" if entry.usable else "no",
            "" if entry.usable else entry.detail,
        )
        for entry in entries
    ]
    print_table((heading, "Device", "Usable", "Why not"), (), rows)
