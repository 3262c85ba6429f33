"""Coverage-guided fuzzing of qtool's readers and of the engine's lowering, with atheris.

    pip install atheris
    python -m fuzz.guided model|engine|calibration|npz|csv|jsonl|png [-max_total_time=60]

Other options are libFuzzer's. It saves an input that fails; name that file to replay it.
"""

import logging
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["qtool"], enable_loader_override=False):
    from qtool.calibration.file import read_calibration
    from qtool.data.images import reader  # noqa: F401
    from qtool.data.options import DataOptions
    from qtool.data.sources import open_dataset
    from qtool.engine.session import Session
    from qtool.errors import QtoolError
    from qtool.graph.load import load_model
    from qtool.graph.normalise import normalise

import numpy as np

from fuzz.damage import damage_file
from fuzz.damage_model import damage_model
from fuzz.seeds import Family, make_seeds

Target = tuple[list[Path], Callable[[Path], object]]


def targets(families: list[Family]) -> dict[str, Target]:
    """For each name, sound files and the code that reads one."""
    feeds = [dict(np.load(family.data[0])) for family in families]

    def run(path: Path) -> None:
        session = Session(path, threads=1)
        for arrays in feeds:
            with suppress(QtoolError):
                session.run({k: v for k, v in arrays.items() if k != "labels"})

    def data(family: Family, suffix: str, **options: str) -> Target:
        inputs = load_model(family.model).inputs
        return (
            [path for path in family.data if path.suffix == suffix],
            lambda path: list(open_dataset(path, inputs, DataOptions(**options)).batches(2)),
        )

    images, _, rows = families
    return {
        "model": ([family.model for family in families], lambda path: normalise(load_model(path))),
        "engine": ([path for family in families for path in family.quantized], run),
        "calibration": ([family.calibration for family in families], read_calibration),
        "npz": data(rows, ".npz"),
        "csv": data(rows, ".csv"),
        "jsonl": data(rows, ".jsonl"),
        "png": data(images, ".png", preset="yolo"),
    }


def main() -> None:
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        seeds, read = targets(make_seeds(Path(folder)))[sys.argv[1]]
        path = Path(folder, "input").with_suffix(seeds[0].suffix)

        def test(content: bytes) -> None:
            path.write_bytes(content)
            with suppress(QtoolError, MemoryError):
                read(path)

        def mutate(content: bytes, most: int, seed: int) -> bytes:
            random = Random(seed)
            with suppress(Exception):  # too damaged to have a structure
                if random.random() < 0.7 and path.suffix == ".onnx":
                    return damage_model(content, random)[:most]
                if random.random() < 0.5:
                    return damage_file(content, path.suffix, random)[:most]
            return bytes(atheris.Mutate(content, most))

        options = ["-timeout=60", "-max_len=100000", f"-seed_inputs={','.join(map(str, seeds))}"]
        atheris.Setup([sys.argv[0], *options, *sys.argv[2:]], test, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
