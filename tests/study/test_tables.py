import io

import pandas
import pytest

from tests.study.searches import N, X, make

PARAMETERS = [
    X,
    {"name": "kind", "type": "choice", "values": ["a", "1", None]},
    {"name": "flag", "type": "choice", "values": [False, True]},
    N | {"when": {"kind": ["a"]}},
]


@pytest.mark.parametrize("through_csv", [False, True])
def test_a_table_of_trials_attaches_to_another_study(through_csv):
    study = make(PARAMETERS)
    *told, failed, _ = study.ask(14)
    for trial in told:
        study.tell(trial, (trial.number / 7, 0.5 if trial.number % 2 else None))
    study.fail(failed, "out of memory")
    table = study.to_dataframe()
    assert list(table.columns[:6]) == ["number", "status", "x", "kind", "flag", "n"]
    assert list(table["loss"][:12]) == [number / 7 for number in range(12)]
    if through_csv:
        table = pandas.read_csv(io.StringIO(table.to_csv()))
    copy = make(PARAMETERS)
    assert len(copy.attach(table)) == 13
    for ours, theirs in zip(copy.trials, study.trials, strict=False):
        assert ours.parameters == pytest.approx(theirs.parameters)
        assert (ours.status, ours.message) == (theirs.status, theirs.message)
        assert ours.standard_errors == theirs.standard_errors
    assert copy.best().metrics == study.best().metrics


def test_cells_as_people_type_them():
    study = make(PARAMETERS)
    text = "x , kind,flag,n,loss\n 0.5, a ,TRUE,2.0,1e-1\n,,,,\n1.00000001,1,false,,0.2\n"
    assert [t.parameters for t in study.attach(pandas.read_csv(io.StringIO(text)))] == [
        {"x": 0.5, "kind": "a", "flag": True, "n": 2},
        {"x": 1.0, "kind": "1", "flag": False},
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,n,loss\n0,1,1\n5,1,1", "Row 1: Parameter 'x' must be"),
        ('x,n,loss\n0,1,1\n0,1,"0,5"', "Row 1: Column 'loss' must hold numbers"),
        ("x;n;loss\n0;1;1", "check the separator"),
        ("x,n\n0,1", "Missing metrics"),
    ],
)
def test_one_bad_row_attaches_nothing(text, message):
    study = make()
    with pytest.raises(ValueError, match=message):
        study.attach(pandas.read_csv(io.StringIO(text)))
    assert study.trials == []


def test_dictionaries_are_rows_too():
    study = make()
    study.attach([{"x": 0.1, "n": 1, "loss": 2.0}, {"x": 0.2, "n": 2, "loss": (1.0, 0.1)}])
    assert study.best().standard_errors == {"loss": 0.1}
    assert make().to_dataframe().shape == (0, 7)
