"""Compare the time to load a model, and a process's peak memory, with ONNX Runtime's.

    python benchmarks/loading.py MODEL.onnx DATA.npz [MODEL.onnx DATA.npz ...]

Each measurement is a fresh process that imports one runtime, loads the file and runs its first
sample twice. Loading excludes the imports; peak memory includes everything. Needs Linux or macOS.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable
from typing import Any

RUNTIMES = ("qtool", "onnxruntime")


def first_sample(path: str) -> dict[str, Any]:
    """Read no more than that, or the data would set the peak."""
    import numpy as np

    feeds = {}
    with zipfile.ZipFile(path) as archive:
        for member in set(archive.namelist()) - {"labels.npy"}:
            with archive.open(member) as file:
                np.lib.format.read_magic(file)
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                content = file.read(int(np.prod(shape[1:])) * dtype.itemsize)
            feeds[member.removesuffix(".npy")] = np.frombuffer(content, dtype).reshape(
                1, *shape[1:]
            )
    return feeds


def loader(runtime: str, threads: int) -> Callable[[str], Callable[[Any], object]]:
    if runtime == "qtool":
        from qtool import Session

        return lambda path: Session(path, threads).run
    from functools import partial

    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return lambda path: partial(ort.InferenceSession(path, options).run, None)


def measure(runtime: str, model: str, data: str, threads: int) -> dict[str, float]:
    feeds, load = first_sample(data), loader(runtime, threads)
    start = time.perf_counter()
    run = load(model)
    loaded = time.perf_counter()
    run(feeds)
    answered = time.perf_counter()
    run(feeds)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "load ms": 1e3 * (loaded - start),
        "load and first run ms": 1e3 * (answered - start),
        "peak MB": peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=RUNTIMES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if len(args.files) % 2:
        parser.error("give each model its data")
    for model, data in zip(args.files[::2], args.files[1::2], strict=True):
        if args.only:
            print(json.dumps(measure(args.only, model, data, args.threads)))
            continue
        command = [sys.executable, __file__, model, data, f"--threads={args.threads}", "--only"]
        rounds = [
            [json.loads(subprocess.check_output([*command, runtime])) for runtime in RUNTIMES]
            for _ in range(args.repeats)
        ]
        print(model)
        for figure in rounds[0][0]:
            ours, theirs = (statistics.median(pair[i][figure] for pair in rounds) for i in (0, 1))
            print(
                f"  {figure:22} qtool {ours:5.0f}  ONNX Runtime {theirs:5.0f}  {ours / theirs:.2f}x"
            )


if __name__ == "__main__":
    main()
