import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.data.helpers import written
from tests.folders import clip
from tests.generation.clients import own_text
from tests.generation.kit import qtool, time_briefly
from tests.generation.models import FIRST, LATER, MERGED, genai, llama, sentences, seq2seq

DATA = {"llama": "own.txt", "odd": "own.txt", "genai": "own.txt", "speech": "clips"}


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    home = tmp_path_factory.mktemp("originals")
    llama(home / "llama")
    llama(home / "odd", width=72)
    genai(home / "genai")
    seq2seq(home / "merged")
    seq2seq(home / "separate", (FIRST, LATER))
    seq2seq(home / "both", (MERGED, FIRST, LATER))
    seq2seq(home / "speech", speech=True)
    written(home / "own.txt", own_text(home / "llama", 12, seed=0))
    written(home / "held.txt", own_text(home / "llama", 8, seed=1))
    written(home / "lines.txt", "\n".join(sentences(12)))
    for index in range(6):
        written(home / f"clips/{index}.wav", clip(np.sin(np.arange(12000) * (index + 1) / 9) / 3))
    return home


@pytest.fixture
def at_home(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    time_briefly(monkeypatch)


@pytest.fixture(scope="session")
def made(originals, tmp_path_factory):
    """The folder that `quantize` makes from a model and its data. Each is made only once."""
    home = tmp_path_factory.mktemp("made")

    def folder(name, weights="int4"):
        if not (output := home / f"{name}-{weights}").exists():
            before = Path.cwd()
            os.chdir(originals)
            try:
                data = DATA.get(name, "lines.txt")
                qtool(f"quantize {name} --data {data} --weights {weights} -o '{output}'")
            finally:
                os.chdir(before)
        return output

    return folder
