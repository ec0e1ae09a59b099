import numpy as np
import pytest

import keras_revopt as kr
from keras_revopt import analysis
from keras_revopt.benchmarks.problem import between, floats, one_of
from tests.analysis import studies

PLOTS = [
    analysis.plot_progress,
    analysis.plot_pareto_front,
    analysis.plot_parallel_coordinates,
    analysis.plot_cross_validation,
    analysis.plot_importance,
    lambda study: analysis.plot_slice(study, "momentum"),
    lambda study: analysis.plot_contour(study, "rate", "optimizer"),
]


@pytest.fixture(scope="module")
def study():
    return studies.training()


def trace(figure, name):
    return next(t for t in figure.data if name in (t.name or ""))


@pytest.mark.parametrize("count", [0, 1, 40])
@pytest.mark.parametrize("plot", PLOTS)
def test_every_plot_draws_or_says_why_not(plot, count, study):
    figure = plot(study if count == 40 else studies.training(count))
    assert bool(figure.data) != bool(figure.layout.annotations)
    assert count == 1 or bool(figure.data) == bool(count)


def test_progress_counts_only_feasible_trials_and_marks_failures(study):
    figure = analysis.plot_progress(study)
    losses = [
        t.metrics["loss"] if t.metrics.get("latency", 99) <= 10 else np.nan for t in study.trials
    ]
    np.testing.assert_array_equal(trace(figure, "best so far").y, np.fmin.accumulate(losses))
    failed = [trial.number for trial in study.trials if trial.status == "failed"]
    assert failed
    assert list(trace(figure, "failed").x) == failed


def test_progress_rises_when_maximizing():
    study = studies.plane(direction="max")
    assert analysis.plot_progress(study).data[0].y[-1] == study.best().metrics["loss"]


def test_a_slice_follows_the_function_on_a_log_axis(study):
    figure = analysis.plot_slice(study, "rate")
    line, best = trace(figure, "median"), study.best().parameters
    truth = [studies.training_metrics(best | {"rate": rate})["loss"] for rate in line.x]
    assert figure.layout.xaxis.type == "log"
    assert (line.x[0], line.x[-1]) == (1e-5, 1.0)
    assert np.median(np.abs(line.y - truth)) < 0.1


def test_a_conditional_slice_goes_through_a_trial_that_has_the_parameter(study):
    assert "momentum" not in study.best().parameters
    figure = analysis.plot_slice(study, "momentum")
    line = trace(figure, "median")
    assert line.y[0] > line.y[-1] > 1.5
    with_momentum = [t for t in study.trials if "momentum" in t.parameters and t.metrics]
    assert len(trace(figure, "trials").x) == len(with_momentum)


def test_a_categorical_slice_has_a_labelled_bar_for_each_value(study):
    figure = analysis.plot_slice(study, "optimizer")
    assert figure.layout.xaxis.ticktext == ("adam", "sgd", "rmsprop")
    assert list(np.argsort(trace(figure, "median").y)) == [0, 2, 1]


def test_a_contour_has_x_across_and_its_uncertainty_beside_it():
    figure = analysis.plot_contour(studies.plane(), "x1", "x2")
    median, width = (t for t in figure.data if t.type == "contour")
    truth = 3 * median.x[None, :] + median.y[:, None]
    assert np.median(np.abs(median.customdata - truth)) < 0.05
    assert width.customdata.min() > 0


def test_parameters_of_different_branches_have_no_contour():
    space = [one_of("branch", {"a": ["x1"], "b": ["x2"]}), *floats([(0, 1)] * 2)]
    study = studies.filled(space, lambda p: {"loss": p.get("x1", 2.0)}, 8)
    assert (
        "never active together"
        in analysis.plot_contour(study, "x1", "x2").layout.annotations[0].text
    )


def test_one_name_in_two_branches():
    space = [
        one_of("branch", ["a", "b"]),
        between("size", 0.0, 1.0) | {"when": {"branch": ["a"]}},
        between("size", 10, 20) | {"when": {"branch": ["b"]}},
    ]
    study = studies.filled(space, lambda p: {"loss": -p["size"]}, 16)
    assert set(analysis.importance(study)) == {"branch", "size"}
    assert trace(analysis.plot_slice(study, "size"), "trials").x.min() >= 10
    assert analysis.plot_parallel_coordinates(study).data[0].dimensions[1].range[0] < 1


def test_the_front_is_that_of_brute_force():
    def metrics(p):
        return {"a": p["x1"], "b": p["x1"] - p["x2"]}

    study = studies.filled(floats([(0, 1)] * 2), metrics, 32, {"a": "min", "b": "max"})
    points = [(t.metrics["a"], t.metrics["b"]) for t in study.trials]
    front = {(a, b) for a, b in points if not any(c < a and d > b for c, d in points)}
    shown = trace(analysis.plot_pareto_front(study), "Pareto front")
    assert set(zip(shown.x, shown.y, strict=True)) == front


def test_a_limited_metric_is_traded_against_the_objective(study):
    shown = trace(analysis.plot_pareto_front(study), "Pareto front")
    assert len(shown.x) > 1
    assert shown.y.max() <= 10
    assert (np.diff(shown.y[np.argsort(shown.x)]) < 0).all()


def test_parallel_coordinates_place_inactive_values_apart(study):
    dimensions = {d.label: d for d in analysis.plot_parallel_coordinates(study).data[0].dimensions}
    assert list(dimensions) == ["rate", "units", "optimizer", "momentum", "loss"]
    momentum = dimensions["momentum"]
    assert momentum.ticktext[0] == "inactive"
    inactive = momentum.values == momentum.tickvals[0]
    np.testing.assert_array_equal(inactive, dimensions["optimizer"].values != 1)


def test_plots_survive_a_changed_space():
    study = studies.filled(
        [one_of("kind", list("abc")), *floats([(0, 4)])], lambda p: {"loss": p["x1"]}, 12
    )
    study.update(parameters=[one_of("kind", list("ab")), *floats([(1, 2), (0, 1)])])
    assert analysis.plot_slice(study, "kind").layout.xaxis.ticktext == ("a", "b", "c")
    assert analysis.plot_contour(study, "x1", "x2").data
    assert analysis.plot_parallel_coordinates(study).data[0].dimensions[2].ticktext[0] == "inactive"


def test_schedules_and_hypergradients_by_step_and_layer():
    values = np.arange(12.0).reshape(6, 2) - 5
    lines = analysis.plot_schedule(values, layers=["first", "second"]).data
    assert [line.name for line in lines] == ["first", "second"]
    np.testing.assert_array_equal(lines[1].y, values[:, 1])
    (heat_map,) = analysis.plot_hypergradients(values).data
    np.testing.assert_array_equal(heat_map.z, values.T)
    assert heat_map.zmin == -heat_map.zmax
    np.testing.assert_array_equal(
        analysis.plot_hypergradients(values[:, 0]).data[0].y, values[:, 0]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: analysis.plot_slice(s, "epochs"), "must be one of .*'rate'"),
        (lambda s: analysis.plot_importance(s, "lost"), "must be one of .*'loss'"),
        (lambda s: analysis.plot_contour(s, "rate", "rate"), "two different"),
        (lambda s: analysis.plot_pareto_front(studies.plane(0)), "two metrics"),
        (lambda s: analysis.plot_schedule(0.1), r"\[steps\]"),
        (lambda s: analysis.plot_schedule(np.ones((3, 2)), layers=["one"]), "each of the 2"),
        (lambda s: kr.report("runs/a", "report.html"), "Study.load"),
    ],
)
def test_bad_arguments(study, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(study)
