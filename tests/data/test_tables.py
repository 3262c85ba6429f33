import numpy as np
import pytest

from qtool.errors import QtoolError
from tests.data.helpers import column, labels, opened, scores, spec, written

INPUTS = [spec("x", "n", 2)]
CLEAN = "a,b,label\n1.5,1234.25,0\n-2,0.125,1\n"

SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": "a;b;label\n1,5;1.234,25;0\n\u22122;0,125;1\n",
    "quoted": '"a", "b", "label"\n"1.5", "1,234.25", "0.0" \n"-2e0", "0.125", "1.0"\n',
    "header case": CLEAN.replace("a,b,label", "A ,B , LABEL"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,\n  \n"),
    "title": "sep=,\nResults, May\n\n" + CLEAN,
    "group names": "Body,,Result\n" + CLEAN,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "pandas": ",0,1,label\n0,1.5,1234.25,0\n1,-2,0.125,1\n",
    "notes": "a,note,b,label\n1.5,fine,1234.25,0\n-2,,0.125,1\n",
    "label first": "target,a,b\n0,1.5,1234.25\n1,-2,0.125\n",
    "label called y": CLEAN.replace("label", "y"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    data = opened(written(tmp_path / "d.CSV", text), INPUTS)
    assert column(data, "x").tolist() == [[1.5, 1234.25], [-2, 0.125]]
    assert labels(data) == [0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,b\n"1,234",2\n', "line 2, column 'a': '1,234' may be 1234 or 1.234.*--decimal"),
        ("a;b\n1.234;2\n", "--decimal"),
        ("a;b\n1,5;2.5\n", "'2.5'.*decimal comma"),
        ("a,b\n1,n/a\n", "line 2, column 'b': 'n/a'"),
        ("a,b\n1,2\nn/a,n/a\n", "line 3, column 'a'"),
        ("a,b\nn/a,n/a\n1,2\n", "line 2, column 'a'"),
        ("a,b\n1,\n", "column 'b': the value is missing"),
        ("a,b\n1,inf\n", "not a finite number"),
        ("a,b\n1,2\n1,5,2,5\n", "line 3 has 4 fields"),
        ('a,b\n1,"2\n3,4\n', "line 2 has a stray quote"),
        ("id,a,b\n1,1,2\n2,3,4\nTotal,4,6\n", "line 4 looks like a row of totals"),
        ("a,b,c\n1,2,3\n", "3 feature columns.*--columns"),
        ("a,label\n1,2\n", "1 feature columns"),
        ("a,b,label\n1,2,cat\n", "--classes"),
        ("a,b,label\n1,2,\n", "label is missing"),
        ("a,b\n", "no samples"),
        ("a,b,label\n", "no samples"),
        ("", "no samples"),
        (CLEAN.encode("utf-16"), "--encoding utf-16"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(QtoolError, match=message):
        column(opened(written(tmp_path / "d.csv", text), INPUTS), "x")


def test_the_assumed_order_of_features_is_stated(tmp_path, caplog):
    path = written(tmp_path / "d.csv", "b,a\n2,1\n")
    assert column(opened(path, INPUTS, columns=["a", "b"]), "x").tolist() == [[1, 2]]
    assert not caplog.text
    opened(path, INPUTS)
    assert "file's order: 'b', 'a'" in caplog.text


def test_options_settle_what_is_ambiguous(tmp_path):
    path = written(tmp_path / "d.csv", "1,234;7;2\n".encode("utf-16"))
    data = opened(
        path, INPUTS, decimal="comma", encoding="utf-16", columns=["3", "1"], label_column="2"
    )
    np.testing.assert_allclose(column(data, "x"), [[2, 1.234]])
    assert labels(data) == [7]


def test_inputs_take_the_columns_with_their_names(tmp_path):
    inputs = [spec("age", "n", 1, dtype="int64"), spec("town", "n", 1, dtype=object)]
    data = opened(written(tmp_path / "d.csv", "Town,note,Age\nLyon,x,31\nOslo,y,45\n"), inputs)
    assert column(data, "age").tolist() == [[31], [45]]
    assert column(data.subset([1]), "town").tolist() == [["Oslo"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.txt", "\ufeffdog\r\n\r\ncat\r\n"),
        ("c.txt", "1: cat\n0: dog\n"),
        ("c.txt", "n02084071 dog, domestic dog\nn02121620 cat, true cat\n"),
        ("c.json", '["dog", "cat"]'),
        ("c.json", '{"cat": 1, "dog": 0}'),
        ("c.json", '{"id2label": {"1": "CAT", "0": "DOG"}}'),
    ],
)
def test_class_files(tmp_path, name, content):
    table = written(tmp_path / "d.csv", "a,b,label\n1,2,cat\n3,4,Dog\n")
    assert labels(opened(table, INPUTS, scores(2), classes=written(tmp_path / name, content))) == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ("title,dog,cat", "3 classes.*scores 2"),
        ("dog,cats", "line 2.*'cat' is not a class"),
        ("cat,cat", r"names the classes \[0, 1\]"),
    ],
)
def test_classes_that_do_not_fit_are_refused(tmp_path, classes, message):
    with pytest.raises(QtoolError, match=message):
        opened(
            written(tmp_path / "d.csv", "a,b,label\n1,2,cat\n"), INPUTS, scores(2), classes=classes
        )
