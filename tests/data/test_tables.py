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
        ("a,b\n1,n/a\n", "line 2, column 'b'.*'n/a'"),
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


def rows_of(values):
    return "".join(",".join(map(str, row)) + "\n" for row in values)


SPECTRA = np.random.default_rng(0).standard_normal((8, 4)).round(2)


@pytest.mark.parametrize(
    "first", ["400,410,420,430", "400.5,411.2,419.9,433.0", "7,2,3,1", "a,b,2020,2021", "1,n/a,3,2"]
)
def test_a_first_row_that_may_be_a_header_needs_a_flag(tmp_path, first):
    path, inputs = written(tmp_path / "d.csv", f"{first}\n{rows_of(SPECTRA)}"), [spec("x", "n", 4)]
    with pytest.raises(QtoolError, match=r"line 1 may be a header or a sample.*--no-header"):
        opened(path, inputs)
    np.testing.assert_allclose(column(opened(path, inputs, header=True), "x"), SPECTRA, 1e-6)
    assert len(opened(path, inputs, header=False)) == 9


@pytest.mark.parametrize(
    "values", [SPECTRA, np.arange(1, 25).reshape(6, 4), np.vstack([np.zeros(4), SPECTRA])]
)
def test_a_first_row_like_the_others_is_a_sample(tmp_path, values):
    data = opened(written(tmp_path / "d.csv", rows_of(values)), [spec("x", "n", 4)])
    np.testing.assert_allclose(column(data, "x"), values, 1e-6)
    assert "has no header" in data.inferred[0]


@pytest.mark.parametrize("text", ["1,,3\n4,5,6\n7,8,9\n", "1,2\n3,4\nlabel,b,c\n4,5,6\n7,8,9\n"])
def test_no_row_of_data_is_skipped_as_a_title(tmp_path, text):
    with pytest.raises(QtoolError):
        column(opened(written(tmp_path / "d.csv", text), [spec("x", "n", 3)]), "x")


@pytest.mark.parametrize(
    ("text", "width"),
    [
        ("x,y,z,grade\n1,2,3,0\n", 3),
        ("kind,x,y\n0,1,2\n", 2),
        ("age,score,passed\n1,2,0\n", 2),
        ("a,b,y\n1,2,0\n", "any"),
    ],
)
def test_a_column_that_may_be_a_feature_is_not_taken_for_the_label(tmp_path, text, width):
    with pytest.raises(QtoolError, match="--label-column"):
        opened(written(tmp_path / "d.csv", text), [spec("input", "n", width)])


@pytest.mark.parametrize(
    ("text", "columns"), [("x,y,z\n1,9,2\n", ["x", "z"]), ("class,b\n1,2\n", ["class", "b"])]
)
def test_choosing_features_makes_no_label_of_a_feature(tmp_path, text, columns):
    batch = next(opened(written(tmp_path / "d.csv", text), INPUTS, columns=columns).batches(1))
    assert (batch.feeds["x"].tolist(), batch.labels) == ([[1, 2]], None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "d.jsonl",
            '{"v": [1, 2.5], "b": 3, "label": true}\n{"v": [4, 5], "b": 6, "label": false}',
        ),
        ("d.csv", 'v,b,label\n"[1, 2.5]",3,TRUE\n"[4, 5]",6,False\n'),
        ("d.csv", "note,x,label\nfine,[1. 2.5 3.],true\n,[4. 5. 6.],false\n"),
    ],
)
def test_lists_are_features_and_truths_are_labels(tmp_path, name, text):
    data = opened(written(tmp_path / name, text), [spec("x", "n", 3)])
    assert (column(data, "x").tolist(), labels(data)) == ([[1, 2.5, 3], [4, 5, 6]], [1, 0])
    assert labels(opened(tmp_path / name, [spec("x", "n", 3)], classes="True,False")) == [0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1, "b": 2, "v": [3, 4]}', "3 feature columns with 4 values"),
        ('{"v": [1, 2]}\n{"v": [1]}', "line 2.*has 1 values"),
        ('{"v": [1, 2], "label": [0, 1]}', "labels.*are lists"),
        ('{"v": [1, 2]}\n' * 50 + '{"v": [1, 2], "label": 1}', "line 1.*label is missing"),
    ],
)
def test_no_json_field_is_dropped_in_silence(tmp_path, text, message):
    with pytest.raises(QtoolError, match=message):
        column(opened(written(tmp_path / "d.jsonl", text), INPUTS), "x")


def test_what_was_inferred_is_stated(tmp_path, caplog):
    path = written(tmp_path / "d.csv", "Survey\nid;a;note;b;target\n1;1,5;x;2;0\n2;3;y;4;1\n")
    assert opened(path, INPUTS).subset([1]).inferred == (
        f"The columns of {path} are separated by semicolons.",
        f"{path} has its header on line 2.",
        f"The features are the columns 'a', 'b' of {path}.",
        f"The numbers of {path} have decimal commas.",
        f"The labels are the column 'target' of {path}.",
    )
    assert "no numbers in the column 'note'" in caplog.text
