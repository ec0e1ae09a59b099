"""Real kills, several processes, and files that are full, damaged or from elsewhere."""

import random
import shutil
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

import keras_revopt as kr
from keras_revopt.records.store import StoreError
from tests.study.searches import bowl, make, optimize, run, start

SAMPLE = Path(__file__).parent / "samples" / "format-1"
ENDLESS = """
study = make(directory=sys.argv[1], strategy=drifting)
while True:
    (trial,) = study.ask()
    study.tell(trial, bowl(trial.parameters))
    print(trial.number)
"""


def execute(directory, statement):
    with closing(sqlite3.connect(directory / "study.db", isolation_level=None)) as connection:
        connection.execute(statement)


def test_kills_lose_nothing_told_and_change_no_later_trial(tmp_path):
    pauses = random.Random(0)
    for _ in range(20):
        with start(ENDLESS, tmp_path) as process:
            told = process.stdout.readline()
            time.sleep(pauses.random() * 0.02)
            process.kill()
            told = [int(number) for number in (told + process.stdout.read()).split()]
        trials = kr.Study.load(tmp_path, read_only=True).trials
        assert all(trials[number].status == "completed" for number in told)
    same = {"objective_name": "loss", "total_trials": len(trials) + 3}
    assert optimize(directory=tmp_path, **same)[2].trials == optimize(**same)[2].trials


def test_a_kill_halfway_through_a_large_write_leaves_none_of_it(tmp_path):
    make(directory=tmp_path).attach({"x": 0.0, "n": 1}, 1.0)
    size = (tmp_path / "study.db").stat().st_size
    code = """
store = kr.Study.load(sys.argv[1])._ledger.store
with store.transaction():
    for number in range(1, 100):
        store.append({"trial": number, "parameters": {}, "message": "x" * 100_000})
    print(), input()
"""
    with start(code, tmp_path) as process:
        process.stdout.readline()
        assert (tmp_path / "study.db").stat().st_size > 100 * size
        process.kill()
    assert len(kr.Study.load(tmp_path, read_only=True).trials) == 1


def test_only_a_dead_processs_trial_is_handed_out_again(tmp_path):
    study = make(directory=tmp_path)
    run("study = make(directory=sys.argv[1]); study.ask()", tmp_path)  # to be told later
    with start(
        "study = make(directory=sys.argv[1]); print(study.ask()); input()", tmp_path
    ) as other:
        other.stdout.readline()
        assert study.ask()[0].number == 2
        other.kill()
    assert [trial.number for trial in study.ask(2)] == [1, 3]
    assert study.tell(0, 1.0).status == "completed"


def test_a_trial_that_kills_its_process_again_and_again_fails(tmp_path):
    for _ in range(5):
        run("import os; optimize(lambda p: os._exit(1), directory=sys.argv[1])", tmp_path)
    first, *others = optimize(directory=tmp_path, total_trials=3)[2].trials
    assert "died 5 times" in first.message and [t.status for t in others] == ["completed"] * 2


def test_processes_share_one_budget(tmp_path):
    code = """
print(), input()
optimize(lambda p: print(p["x"]) or slow_bowl(p), directory=sys.argv[1], total_trials=90,
         strategy=kr.strategies.Random())
"""
    processes = [start(code, tmp_path) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    shares = [process.communicate(timeout=120)[0].split() for process in processes]
    assert [process.returncode for process in processes] == [0] * 3 and max(map(len, shares)) < 90
    trials = kr.Study.load(tmp_path).trials
    assert sorted(float(x) for s in shares for x in s) == sorted(t.parameters["x"] for t in trials)
    assert [t.metrics["objective"] for t in trials] == [bowl(t.parameters) for t in trials]
    assert len(trials) == 90


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
def test_a_full_disk_loses_nothing_and_the_call_can_be_repeated(tmp_path):
    code = """
import resource
study = make(directory=sys.argv[1])
first, second = study.ask(2)
study.tell(first, 1.0)
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, -1))
try:
    study.tell(second, 0.5, extras={"large": "x" * 100_000})
except OSError as error:
    print(error, [trial.status for trial in kr.Study.load(sys.argv[1]).trials])
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
study.tell(second, 0.5, extras={"large": "x" * 100_000})
"""
    output = run(code, tmp_path)
    assert "disk may be full" in output and "['completed', 'running']" in output
    assert kr.Study.load(tmp_path).best().number == 1


def edit(change):
    return lambda d: (d / "study.db").write_bytes(change((d / "study.db").read_bytes()))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (edit(lambda data: data[: len(data) // 2]), "is damaged"),
        (edit(lambda data: data[:-100]), "is damaged"),
        (edit(lambda data: b"not a database" * 50), "is damaged"),
        (edit(lambda data: data.replace(b'"completed"', b'"complated"', 1)), "checksum"),
        (lambda d: execute(d, "DELETE FROM events WHERE id = 3"), "record 3 is missing"),
        (lambda d: execute(d, "PRAGMA user_version = 2"), "Upgrade keras-revopt"),
        (lambda d: execute(d, "PRAGMA application_id = 7"), "another program"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused_and_left_alone(tmp_path, harm, message):
    optimize(directory=tmp_path)
    harm(tmp_path)
    before = (tmp_path / "study.db").read_bytes()
    for attempt in (kr.Study.load, lambda directory: make(directory=directory)):
        with pytest.raises(StoreError, match=message):
            attempt(tmp_path)
    assert (tmp_path / "study.db").read_bytes() == before


def test_paths_that_hold_no_study(tmp_path):
    with pytest.raises(FileNotFoundError, match="There is no study"):
        kr.Study.load(tmp_path)
    with pytest.raises(ValueError, match="mounted file system"):
        make(directory="ram://runs")
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="may be written to"):
        make(directory=tmp_path / "file")
    make(directory=tmp_path / "a?b#c %41").ask()
    with pytest.raises(StoreError, match="read_only"):
        kr.Study.load(tmp_path / "a?b#c %41", read_only=True).tell(0, 1.0)


def test_a_deleted_directory_is_written_again(tmp_path):
    study = make(directory=tmp_path / "runs")
    first, second = study.ask(2)
    study.tell(first, 1.0)
    shutil.rmtree(tmp_path / "runs")
    study.tell(second, 2.0)
    assert [t.metrics["loss"] for t in kr.Study.load(tmp_path / "runs").trials] == [1.0, 2.0]


def test_the_committed_sample_of_format_1_opens_and_goes_on(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "sample")
    study = kr.Study.load(tmp_path / "sample")
    statuses = [trial.status for trial in study.trials]
    assert statuses == ["completed", "failed", "stopped", "running", "completed", "failed"]
    best = study.best()
    assert best.parameters == {"rate": 0.01, "kind": "deep", "layers": 3}
    assert best.metrics == {"loss": 0.25, "latency": 18.0}
    assert best.standard_errors == {"latency": 0.5} and best.gradients == {"loss": {"rate": -2.0}}
    assert best.extras == {"schedule": [0.1, 0.05]}
    assert study.trials[2].curve == [(1, {"loss": 2.0}), (2, {"loss": 1.9})]
    assert [c.text for c in study.space.constraints] == ["rate + layers <= 3.5"]
    history = study.history()
    assert history.study_seed == 7 and len(history.related[0].trials) == 1
    study.tell(3, {"loss": 0.1, "latency": 3.0})
    assert study.best().number == 3 and study.ask()[0].number == 6
