"""Missing cells and class labels, for graphs like those that skl2onnx writes."""

import numpy as np
import pytest

from qtool.errors import QtoolError
from tests.data.helpers import column, labels, written
from tests.engine.models import parse
from tests.folders import Pair, data_for, write_parquet

IMPUTER = "ai.onnx.ml.Imputer<imputed_value_floats = [9.0]>"


def classifier(folder, classes="classlabels_ints = [3, 5]", first=IMPUTER, second=IMPUTER):
    """Chooses the first class if `a` is greater than `b`."""
    steps = [x.replace(">", ", replaced_value_float = nan>") for x in (first, second)]
    kind = "string" if "strings" in classes else "int64"
    model = parse(f"""(float[n, 1] a, float[n, 1] b) => ({kind}[n] label, float[n, 2] chances) {{
        left = {steps[0]}(a)
        right = {steps[1]}(b)
        both = Concat<axis = 1>(left, right)
        label, chances = ai.onnx.ml.LinearClassifier<
            {classes}, coefficients = [1.0, 0.0, 0.0, 1.0], intercepts = [0.0, 0.0]
        >(both)
    }}""")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return written(folder / "model.onnx", model.SerializeToString())


def test_missing_cells_reach_the_imputer(tmp_path):
    text = written(tmp_path / "d.csv", "a,b\n,1\nNA,2\n?,3\n4,4\n")
    typed = write_parquet(tmp_path / "d.parquet", {"a": [None, np.nan, None, 4], "b": [1, 2, 3, 4]})
    for path in (text, typed):
        found = column(data_for(classifier(tmp_path), path), "a")
        np.testing.assert_array_equal(found.ravel(), [np.nan, np.nan, np.nan, 4])


def test_only_an_imputed_column_may_have_gaps(tmp_path):
    model = classifier(tmp_path, second="Identity")
    assert np.isnan(column(data_for(model, written(tmp_path / "d.csv", "a,b\n,1\n")), "a")).all()
    with pytest.raises(QtoolError, match=r"line 3, column 'b'.*does not impute it"):
        column(data_for(model, written(tmp_path / "d.csv", "a,b\n,1\n2,\n")), "a")


def test_a_typing_error_is_no_missing_cell(tmp_path):
    with pytest.raises(QtoolError, match="'1O' is not a finite number"):
        column(data_for(classifier(tmp_path), written(tmp_path / "d.csv", "a,b\n1O,1\n")), "a")


@pytest.mark.parametrize(
    ("classes", "first", "second"),
    [
        ("classlabels_ints = [3, 5]", "3", "5.0"),
        ("classlabels_ints = [1, 2]", "1", "2"),
        ("classlabels_ints = [-1, 1]", "-1", "1"),
        ('classlabels_strings = ["ill", "well"]', "ill", "Well"),
    ],
)
def test_labels_are_the_models_own(tmp_path, classes, first, second):
    rows = f"a,b,label\n,1,{first}\n1,2,{second}\n1,,{second}\n2,1,{second}\n"
    model = classifier(tmp_path, classes)
    pair = Pair(model, model, written(tmp_path / "d.csv", rows))
    assert labels(pair.data) == [0, 1, 1, 1]
    assert pair.values()["top1"] == (0.75, 0.75)
