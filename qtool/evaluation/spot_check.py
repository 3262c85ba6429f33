"""Whether Qualcomm's simulator, or the device, computes what a CPU does with the same file.

The simulator is too slow for a whole evaluation, so it gets two samples. It gets a process of its
own too, since its compiler crashes on some graphs.
"""

import pickle
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qtool import qnn
from qtool.errors import QtoolError
from qtool.evaluation.options import EvalOptions
from qtool.evaluation.runners import Runner, open_engine
from qtool.graph.load import load_model
from qtool.measure.error import powers, sqnr_db
from qtool.signature import Feeds

SAMPLES = 2
# Sound files differ by a few decibels from one runtime to the other, and by more when very quiet.
_GAP_DB, _SOUND_DB = 10.0, 30.0

Outputs = Mapping[str, Any]


class SpotCheck(NamedTuple):
    faults: list[str]
    refused: set[str] | None = None
    """The nodes that were left to the CPU, if the file loaded."""


def run(
    path: Path,
    calls: Sequence[Feeds],
    outputs: Sequence[str],
    on_cpu: tuple[Runner, Runner],
    options: EvalOptions,
) -> SpotCheck:
    """`on_cpu` runs the float model and the file."""
    where = "in Qualcomm's simulator" if qnn.is_simulated() else "on the NPU"
    request = pickle.dumps((path, calls, options.threads, options.op_libraries))
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__], input=request, capture_output=True, check=False
    )
    if child.returncode == 1:  # Python's own status for an exception
        raise RuntimeError(f"The check {where} failed: {child.stderr.decode(errors='replace')}")
    if child.returncode:
        return SpotCheck([f"it crashes {where}"])
    answer = pickle.loads(child.stdout)
    if isinstance(answer, str):
        return SpotCheck([f"it does not run {where} ({answer})"])
    results, refused = answer
    losses = [
        _losses(outputs, on_cpu[0](feeds), on_cpu[1](feeds), result)
        for feeds, result in zip(calls, results, strict=True)
    ]
    faults = [
        f"{name!r} has {npu_db:.1f} dB {where}, against {cpu_db:.1f} dB on the CPU"
        for name, (cpu_db, npu_db) in losses[0].items()
        if all(name in others for others in losses)  # a near tie can ruin one sample
    ]
    return SpotCheck(faults, refused)


def _losses(
    names: Sequence[str], expected: Outputs, on_cpu: Outputs, on_npu: Outputs
) -> dict[str, tuple[float, float]]:
    """The outputs that are far worse on the NPU, with both SQNRs."""
    found = {}
    for name in names:
        wanted, *results = expected[name], on_cpu[name], on_npu[name]
        is_float = isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f"
        if is_float and all(result.shape == wanted.shape for result in results):
            cpu_db, npu_db = (_sqnr_db(wanted, result) for result in results)
            if npu_db < min(cpu_db - _GAP_DB, _SOUND_DB):
                found[name] = cpu_db, npu_db
    return found


def _sqnr_db(*pair: Any) -> float:
    found = powers(*(np.asarray(values, np.float32).reshape(-1, 1) for values in pair))
    return sqnr_db(found.signal.sum(), np.inf if found.is_broken else found.noise.sum())


def _answer(path: Path, calls: Sequence[Feeds], threads: int, libraries: Sequence[Path]) -> object:
    options = EvalOptions(engine="qnn", threads=threads, op_libraries=tuple(libraries))
    try:
        with qnn.without_chatter():
            engine = open_engine(load_model(path), options)
            return [engine.run(feeds) for feeds in calls], engine.refused
    except QtoolError as error:
        return str(error)


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(_answer(*pickle.load(sys.stdin.buffer))))
    sys.stdout.flush()
