import pytest

from dcn import labels, packing
from dcn.errors import DcnError
from dcn.manifest import Label
from logs import log_of

CLICKS = Label(name="y", task="binary", classes=("0", "1"))


def batch_of(column):
    return packing.from_columns(["y"], [column], len(column))


def settled(column, task=None):
    counter = labels.LabelCounter("y", task)
    for part in (column[:3], column[3:]):
        if part:
            counter.add(batch_of(part), 0)
    return counter.finish()


@pytest.mark.parametrize(
    ("no", "yes"),
    [
        (0, 1),
        (-1, 1),
        ("-1", "+1"),
        ("0.0", 1.0),
        (False, True),
        ("FALSE", "True"),
        ("No", " YES "),
        ("f", "t"),
    ],
)
def test_every_spelling_of_a_click(no, yes):
    column = [yes, no, no, yes]
    label = settled(column)
    assert label.task == "binary"
    assert labels.classes_of(label, batch_of(column), 0).tolist() == [1, 0, 0, 1]
    assert labels.classes_of(CLICKS, batch_of(column), 0).tolist() == [1, 0, 0, 1]
    assert labels.likely_clicks(batch_of(column), 0).tolist() == [True, False, False, True]


def test_files_may_spell_clicks_differently():
    assert settled([0, 1, 0, "true", "false"]) == Label(name="y", task="binary", classes=("0", "1"))


@pytest.mark.parametrize(
    ("column", "task", "classes"),
    [
        ([10, 2, "2.0", 1, 10], None, ("1", "2", "10")),
        ([-1, 0, 1] * 2, None, ("-1", "0", "1")),
        (["skip", "buy", "Buy"], None, ("Buy", "buy", "skip")),
        (["a", "b"], None, ("a", "b")),
        ([0, 1] * 100 + [2], "multiclass", ("0", "1", "2")),
    ],
)
def test_classes(column, task, classes):
    label = settled(column, task)
    assert (label.task, label.classes) == ("multiclass", classes)
    assert labels.classes_of(label, batch_of(list(classes[::-1])), 0).tolist() == [*range(len(classes))][::-1]


@pytest.mark.parametrize(
    ("column", "task", "message"),
    [
        ([0, 1] * 99 + [2, 2], None, "'2' is not a click label.*--task multiclass"),
        ([0, 1] * 200 + [-1] * 3, None, "'-1' is not a click label"),
        ([0] * 200 + ["x"], None, "'x' is not a click label"),
        ([0, 1, 0, 1, 47], None, "'47' is not a click label"),
        (["a", "b"], "binary", "'a' is not a click label"),
        ([0, 1, 0.25, 0.5], None, "'0.25' is a fraction"),
        ([0, 1, "NA", "NA"], None, "'NA' looks like a missing label"),
        *(
            ([0, 1, gap], None, "row 2, 'y': the label is missing")
            for gap in (None, " ", "NaN", float("nan"))
        ),
        ([0, 0], None, "is '0' in every row"),
        ([1, "yes"], None, "in every row"),
        (["a"], "multiclass", "in every row"),
        ([], None, "no rows"),
        ([0, [0, 1]], None, "single value"),
        (list(range(1001)), None, "more than 1,000 different values"),
    ],
)
def test_labels_that_cannot_be_trained_on(column, task, message):
    with pytest.raises(DcnError, match=message):
        settled(column, task)


def test_a_stray_is_named_by_file_and_line(tmp_path):
    log = log_of(tmp_path, "a,click\n" + "x,0\nx,1\n" * 20_000 + "x,2\n" + "x,0\n" * 20_000)
    counter = labels.LabelCounter("click")
    for batch in log.batches(["click"]):
        counter.add(batch, 0)
    with pytest.raises(DcnError, match=r"log\.csv, line 40002, 'click': '2'"):
        counter.finish()


def test_a_label_that_the_model_does_not_know_is_named():
    with pytest.raises(DcnError, match="row 2, 'y': '-1' is not a click label"):
        labels.classes_of(CLICKS, batch_of([0, 1, -1]), 0)
    with pytest.raises(DcnError, match=r"row 1, 'y': 'c' is not a class \('a', 'b'\)"):
        labels.classes_of(settled(["a", "b"]), batch_of(["a", "c"]), 0)


def test_likely_clicks_never_raises():
    assert labels.likely_clicks(batch_of([None, "x", 1]), 0).tolist() == [False, False, True]
    assert labels.likely_clicks(batch_of([[0, 1]]), 0).tolist() == [False]


def test_weights():
    assert labels.weights_of(batch_of([0, "2.5"]), 0).tolist() == [0, 2.5]
    for bad, message in [(None, "is missing"), (-1, "is -1"), ("inf", "is inf"), ("x", "not a number")]:
        with pytest.raises(DcnError, match=f"row 1, 'y'.*{message}"):
            labels.weights_of(batch_of([1, bad]), 0)
