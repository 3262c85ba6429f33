"""The time and the peak memory of one qtool command, in a process of its own. Linux only."""

import atexit
import json
import re
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import NamedTuple


class Footprint(NamedTuple):
    seconds: float
    """Without the imports, which would flatter any ratio."""
    peak_bytes: int
    """The resident set at its largest, mapped files included."""


def measure(*arguments: object) -> Footprint:
    command = [sys.executable, __file__, *map(str, arguments), "--quiet", "--no-config"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"qtool {arguments[0]} ended with {result.returncode}:\n{result.stderr}")
    return Footprint(*json.loads(result.stdout.splitlines()[-1]))


def _report(start: float) -> None:
    # Unlike getrusage, this starts afresh at exec, without the parent's peak.
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    print(json.dumps([time.perf_counter() - start, 1024 * int(found[1])]))


if __name__ == "__main__":
    from qtool.cli import main

    import_module("qtool.api." + {"eval": "evaluate"}.get(sys.argv[1], sys.argv[1]))
    atexit.register(_report, time.perf_counter())
    main(sys.argv[1:], "qtool")
