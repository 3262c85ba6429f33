import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_example_in_the_api_page_runs(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "sample_models/cnn", tmp_path / "sample_models/cnn")
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text("utf-8"), re.S)
    names = {}
    exec(example, names)
    assert names["logits"].shape == (4, 10)
