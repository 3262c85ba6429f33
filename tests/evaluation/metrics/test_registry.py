import json
import subprocess
import sys

import numpy as np

from qtool.evaluation.metrics.registry import definitions, listed_names
from tests.evaluation.kit import Echo

NEW_FILE = """
from qtool.evaluation.metrics.base import SummedMetric, both, label_of, ratio
from qtool.evaluation.metrics.registry import Need, register

_ONE_VALUE = Need("one value for each sample", lambda reading: reading.output.size == 1)


@register(
    "mape",
    "regression",
    aliases=("relative_error",),
    needs=(_ONE_VALUE,),
    undefined_since="every label is 0",
)
class RelativeError(SummedMetric):
    def add(self, sample):
        if truth := label_of(sample).item():
            errors = [abs(x.item() / truth - 1) for x in both(sample, self._layout.name)]
            self.sums.add(sample.position, [[error, 1] for error in errors])

    def results(self, level):
        return self.paired("mape", ratio(0, 1), level, higher_is_better=False, fraction=False)
"""
RUN = """
import json, sys
from qtool.evaluation import metrics
metrics.__path__.append(sys.argv[1])  # as if the file lay in the package
from click.testing import CliRunner
from qtool.cli import main
results = []
for args in json.loads(sys.argv[2]):
    results.append([CliRunner().invoke(main, args).output, "numpy" in sys.modules])
print(json.dumps(results))
"""


def test_help_lists_each_metric_once():
    assert sorted(listed_names()) == sorted(metric.name for metric in definitions())


def test_a_metric_is_one_new_file(tmp_path):
    (tmp_path / "relative_error.py").write_text(NEW_FILE)

    def command(name, width, labels, *flags):
        (folder := tmp_path / name).mkdir()
        echo = Echo(folder, np.full((8, width), 11.0), np.full((8, width), 12.0), labels)
        np.savez(folder / "data.npz", **echo.data)
        files = [echo.float_path, echo.other_path, "--data", folder / "data.npz"]
        return ["eval", *map(str, files), "--no-config", "--metric", "Relative-Error", *flags]

    tens, report = np.full(8, 10.0), tmp_path / "report.json"
    commands = [
        ["eval", "--help-all"],
        command("good", 1, tens, "--report", str(report)),
        command("unlabelled", 1, None),
        command("wide", 3, tens),
        command("zeros", 1, 0 * tens, "--max-drop", "mape=1"),
    ]
    done = subprocess.run(
        [sys.executable, "-c", RUN, tmp_path, json.dumps(commands)], capture_output=True, check=True
    )
    (usage, imports_numpy), *results = json.loads(done.stdout)
    assert "mape" in usage
    assert not imports_numpy
    found = json.loads(report.read_text())
    assert found["task"] == "regression"
    mape = found["metrics"]["mape"]
    np.testing.assert_allclose([mape["float"], mape["quantized"]], [0.1, 0.2])
    causes = ("mape needs labels", "mape needs one value for each", "since every label is 0")
    for cause, (output, _) in zip(causes, results[1:], strict=True):
        assert cause in " ".join(output.split())
