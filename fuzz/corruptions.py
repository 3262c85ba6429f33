"""Run qtool's commands on seeded corruptions of each kind of file, under a cap on memory and time.

    python -m fuzz.corruptions [KIND]... [--count 1000] [--first 0] [--keep FOLDER]

Each must end with status 0, 1 or 2 and print no traceback. Needs Linux, for fork and its limits.
"""

import argparse
import gc
import json
import os
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random

from fuzz.damage import damage_file
from fuzz.damage_model import damage_model
from fuzz.seeds import Family, make_seeds
from qtool.cli import main as qtool_main
from qtool.evaluation import latency

KINDS = ("float", "quantized", "calibration", "data")
MEMORY_BYTES = 1 << 30
CPU_SECONDS = 10
WALL_SECONDS = 180

_CASES_PER_CHILD = 50  # a fork costs as much as a case

Command = list[object]


@dataclass(frozen=True)
class Outcome:
    kind: str
    seed: int
    statuses: list[int]
    """Negative for a signal: SIGPROF and SIGALRM are the caps on time."""
    last_command: str
    output: str

    @property
    def is_sound(self) -> bool:
        return set(self.statuses) <= {0, 1, 2} and "Traceback" not in self.output

    def __str__(self) -> str:
        status = self.statuses[-1]
        how = signal.Signals(-status).name if status < 0 else f"status {status}"
        return f"{self.kind}:{self.seed} {how} from {self.last_command}\n{self.output[-400:]}"


def outcomes(
    cases: Sequence[tuple[str, int]], folder: Path, keep: Path | None = None
) -> Iterator[Outcome]:
    take_turns = latency.take_turns
    # Timing a model would take longer than all the rest.
    latency.take_turns = lambda entrants, seconds, rounds: take_turns(entrants, 0, rounds)
    families = make_seeds(folder / "seeds")
    # A sound run of each command imports, once and for all children, what it needs.
    for command in _commands("float", families[0], families[0].model, Random(0), every=True):
        if (status := _run(command, folder)) != 0:
            sys.exit(f"The undamaged files end with status {status}: {command}")
    gc.freeze()
    waiting = deque(cases)
    while waiting:
        batch = list(islice(waiting, _CASES_PER_CHILD))
        for statuses in _in_child(batch, families, folder):
            kind, seed = waiting.popleft()
            work = folder / f"{kind}-{seed}"
            texts = ((work / name).read_text(errors="replace") for name in ("command", "log"))
            outcome = Outcome(kind, seed, statuses, *texts)
            if keep and not outcome.is_sound:
                shutil.copytree(work, keep / work.name, dirs_exist_ok=True)
            shutil.rmtree(work)
            yield outcome


def _damaged(kind: str, family: Family, folder: Path, random: Random) -> Path:
    calibrations = [family.calibration, family.calibration, family.shards[0]]
    sources = ([family.model], family.quantized, calibrations, family.data)
    source = random.choice(sources[KINDS.index(kind)])
    content, path = source.read_bytes(), folder / f"damaged{source.suffix}"
    if source.suffix == ".onnx":
        path.write_bytes(damage_model(content, random))
    else:
        path.write_bytes(damage_file(content, source.suffix, random))
    return path


def _commands(
    kind: str, family: Family, damaged: Path, random: Random, every: bool = False
) -> list[Command]:
    """The command that reads most of this kind of file, and one other."""
    model = damaged if kind == "float" else family.model
    int8 = damaged if kind == "quantized" else random.choice(family.quantized)
    file = damaged if kind == "data" else family.data[0]
    data: Command = ["--data", file, "--threads", 1]
    data += ["--preset", "yolo"] if file.suffix in (".png", ".jpg") else []
    recipe = random.choice(
        ([], [], [], ["--format", "qoperator"], ["--effort", "high"], ["--target", "tensorrt"])
    )
    quantize: Command = ["quantize", model, "-o", "out.onnx"]
    evaluate: Command = ["eval", model, int8, *data, "--report", "out.html"]
    runs = model if kind == "float" else int8
    run, inspect = ["run", runs, *data, "-o", "out.npz"], ["inspect", runs]
    if kind == "calibration":
        method = random.choice(("auto", "auto", "minmax", "percentile", "entropy", "mse"))
        return [
            [*quantize, "--calibration", damaged, "--method", method, "--threads", 1],
            ["merge", family.shards[1], damaged, "-o", "out.calib"],
        ]
    calibrate = ["calibrate", model, *data, "-o", "out.calib"]
    first, *others = {
        "float": [[*quantize, *data, *recipe], quantize, inspect, run, [*evaluate, "--layers"]],
        "quantized": [[*evaluate, *random.choice(([], ["--layers"]))], inspect, run],
        "data": [evaluate, [*quantize, *data], calibrate, run],
    }[kind]
    return [first, *(others if every else [random.choice(others)])]


def _in_child(
    cases: Sequence[tuple[str, int]], families: Sequence[Family], folder: Path
) -> Iterator[list[int]]:
    """Each case's statuses, up to and including the one that the child dies of."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.close(reader)  # so that it ends with its parent
            mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY_BYTES,) * 2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            for kind, seed in cases:
                signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
                signal.alarm(WALL_SECONDS)
                os.write(writer, f"{_run_case(kind, seed, families, folder)}\n".encode())
                gc.collect()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writer)
    with open(reader) as lines:
        yield from map(json.loads, lines)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        yield [status]


def _run_case(kind: str, seed: int, families: Sequence[Family], folder: Path) -> list[int]:
    random, work = Random(f"{kind} {seed}"), folder / f"{kind}-{seed}"
    work.mkdir()
    family, statuses = random.choice(families), []
    for command in _commands(kind, family, _damaged(kind, family, work, random), random):
        statuses.append(_run(command, work))
        if statuses[-1] not in (0, 1, 2):
            break
    return statuses


def _run(command: Command, folder: Path) -> int:
    """As the `qtool` script would, in `folder`, with all output going to its log."""
    arguments = [*map(str, command), "--no-config"]
    (folder / "command").write_text(" ".join(arguments))
    sys.stdout.flush()
    home, streams = os.getcwd(), {number: os.dup(number) for number in (1, 2)}
    with (folder / "log").open("a") as log:
        for number in streams:
            os.dup2(log.fileno(), number)
    try:
        os.chdir(folder)
        qtool_main(arguments, "qtool")
    except SystemExit as end:
        return int(end.code or 0)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os.chdir(home)
        for number, stream in streams.items():
            os.dup2(stream, number)
            os.close(stream)
    return 3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "kinds", nargs="*", help=f"of {', '.join(KINDS)}; or KIND:SEED for one case"
    )
    parser.add_argument("--count", type=int, default=1000, help="corruptions of each kind")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--keep", type=Path, help="a folder for the files and logs of failures")
    given = parser.parse_args()
    cases = []
    for kind, _, seed in (word.partition(":") for word in given.kinds or KINDS):
        if kind not in KINDS:
            parser.error(f"{kind} is not one of {', '.join(KINDS)}")
        seeds = [int(seed)] if seed else range(given.first, given.first + given.count)
        cases += [(kind, seed) for seed in seeds]
    counts: Counter[tuple[str, int | None]] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for outcome in outcomes(cases, Path(folder), given.keep):
            counts[outcome.kind, outcome.statuses[0] if outcome.is_sound else None] += 1
            if not outcome.is_sound:
                print(outcome, flush=True)
    for kind in dict(cases):
        done, rejected, refused, failed = (counts[kind, status] for status in (0, 1, 2, None))
        print(f"{kind}: {done + rejected} ran, {refused} were refused, {failed} failed")
    return int(any(status is None for _, status in counts))


if __name__ == "__main__":
    sys.exit(main())
