import re
import runpy
from pathlib import Path

from click.testing import CliRunner

from qtool.cli import main

DOCS = Path(__file__).parents[2] / "docs"


def test_the_command_reference_is_current():
    script = runpy.run_path(str(DOCS / "update_commands.py"))
    is_current = script["PAGE"].read_text(encoding="utf-8") == script["current_page"]()
    assert is_current, "Run `python docs/update_commands.py`."


def test_the_config_example_is_accepted(tmp_path):
    example = re.search("```toml(.*?)```", (DOCS / "config.md").read_text("utf-8"), re.DOTALL)[1]
    (tmp_path / "qtool.toml").write_text(example)
    model = str(DOCS.parent / "sample_models" / "cnn" / "model.onnx")
    args = ["eval", model, model, "--config", str(tmp_path / "qtool.toml")]
    assert (
        f"{tmp_path / 'photos' / 'validation'} does not exist"
        in CliRunner().invoke(main, args).stderr
    )
