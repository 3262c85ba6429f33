import pytest

from tests.folders import Pair, answerer, write_lines

CONTEXT = "w10 the w11 , w12 w13"


def asked(folder, after, *answers, context=CONTEXT, **data):
    """The float model answers `the w11 , w12`."""
    rows = [{"question": "w0", "context": context, "answers": {"text": x}} for x in answers]
    models = answerer(folder / "a", {"the": 5}, {"w12": 5}), answerer(folder / "b", *after)
    return Pair(*models, write_lines(folder / "d.jsonl", rows), data)


@pytest.mark.parametrize(
    ("start", "end", "answers", "exact", "f1"),
    [
        ("w11", "w12", ["The W11, w12."], 1, 1),
        ("w10", "w13", ["w11 w12"], 0, 2 / 3),
        ("w12", "w13", ["w11 w12"], 0, 1 / 2),
        ("w12", "w13", ["w11 w12", "w13"], 0, 2 / 3),
        ("w13", "w13", ["w11 w12"], 0, 0),
        ("the", "the", ["w11 w12", "."], 0, 0),
    ],
)
def test_answers_are_scored_as_squad_does(tmp_path, start, end, answers, exact, f1):
    found = asked(tmp_path, ({start: 5}, {end: 5}), answers).values()
    assert found == {
        "f1": (1, pytest.approx(f1)),
        "exact_match": (1, exact),
        "span_agreement": (1, 0),
    }


def test_an_answer_is_in_the_context_and_ends_after_it_starts(tmp_path):
    after = {"w0": 9, "the": 5}, {"w0": 9, "w10": 6, "w12": 5}
    assert asked(tmp_path, after, ["w11 w12"]).values()["span_agreement"] == (1, 1)


def test_a_model_that_answers_nothing_agrees_on_nothing(tmp_path):
    silent = {"[CLS]": 9, "the": 5}, {"[CLS]": 9, "w12": 5}
    scores = asked(tmp_path, silent, *[["w11 w12"]] * 12).scores()
    assert [output.agreement for output in scores.outputs.values()] == [0, 0]
    assert scores.collapse_signs
    assert "would rather not answer" in scores.changes.listed[0].texts.after

    found = asked(tmp_path, silent, ["w11 w12"], ["w11 w12"], ["w11 w12"], []).values()
    assert found["f1"] == found["exact_match"] == (3 / 4, 1 / 4)


def test_the_best_window_answers_and_shards_may_part_the_windows(tmp_path):
    context = "w20 " * 40 + CONTEXT + " w21" * 40
    answers = [["w11 w12"], ["w13"], ["w12 w13"], ["w11 w12"]]
    pair = asked(tmp_path, ({"w13": 5}, {"w13": 5}), *answers, context=context, max_length=32)
    changes = pair.scores().changes
    assert len(pair.data) > 12
    assert pair.values()["exact_match"] == (2 / 4, 1 / 4)
    assert (changes.answers, changes.total, changes.broke, changes.fixed) == (4, 4, 2, 1)
    pair.check_shards_merge()
