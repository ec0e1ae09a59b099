import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import keras_revopt as kr
from keras_revopt.analysis import arm_effects, plot_arm_effects
from keras_revopt.strategies import Bandit
from keras_revopt.strategies.arms import Belief
from tests.strategies.searches import between, one_of

ARMS = [one_of("arm", ["a", "b", "c"], control="b")]


def measured(objectives=None, constraints=(), **results):
    study = kr.Study(ARMS, objectives or {"gain": "max"}, constraints, seed=0)
    for arm, metrics in results.items():
        study.attach({"arm": arm}, metrics)
    return study


def shares(study, count=200):
    arms = [trial.parameters["arm"] for trial in study.ask(count)]
    return np.array([arms.count(arm) for arm in "abc"]) / count


def test_shrinkage_equals_importance_sampling_of_the_hierarchical_model():
    means, errors = np.array([0.0, 1.0, 3.0, np.nan]), np.array([0.5, 0.7, 2.0, np.nan])
    rng, size = np.random.default_rng(0), 400_000
    spreads = stats.halfcauchy.rvs(scale=1.5 + 0.7, size=(size, 1), random_state=rng)
    arms = rng.uniform(-15, 15, (size, 1)) + spreads * rng.standard_normal((size, 3))
    weights = stats.norm.pdf(means[:3], arms, errors[:3]).prod(1)
    mean = np.average(arms, 0, weights)
    deviation = np.average((arms - mean) ** 2, 0, weights) ** 0.5
    belief = Belief(means, errors)
    np.testing.assert_allclose(np.array(belief.moments)[:, :3], [mean, deviation], atol=0.05)
    drawn = belief.draw(rng)[:, :3]
    np.testing.assert_allclose([drawn.mean(0), drawn.std(0)], [mean, deviation], atol=0.08)
    assert belief.moments[1][3] > belief.moments[1][:3].max()


def test_a_lucky_noisy_arm_is_shrunk_and_a_precise_one_is_not():
    a, b, c = arm_effects(measured(a=(1.1, 0.01), b=(1.0, 0.01), c=(3.0, 3.0)))
    assert [arm.is_control for arm in (a, b, c)] == [False, True, False]
    assert c.observed == pytest.approx((3.0, 3.0)) and c.shrunk[0] < 1.4
    assert a.effect == pytest.approx(0.1, abs=0.005) == a.relative_effect
    assert np.diff(a.interval) == pytest.approx(2 * 1.96 * 0.01 * 2**0.5, rel=0.08)
    assert a.chance_better > 0.999 and b.interval == (0, 0)


def test_a_batch_follows_the_weights_in_either_direction():
    for direction, favourite in (("max", 2), ("min", 0)):
        study = measured({"gain": direction}, a=(1.0, 0.2), b=(1.2, 0.2), c=(1.5, 0.2))
        weights = np.array([arm.weight for arm in arm_effects(study)])
        assert weights.sum() == pytest.approx(1) and weights.argmax() == favourite
        np.testing.assert_allclose(shares(study), weights, atol=0.04)


def test_regret_is_far_below_even_allocation_and_the_best_arm_is_named():
    rates, rng = {"a": 0.1, "b": 0.2, "c": 0.35}, np.random.default_rng(0)
    study = kr.Study(ARMS, {"clicked": "max"}, seed=0)
    for _ in range(30):
        for trial in study.ask(30):
            study.tell(trial, float(rng.random() < rates[trial.parameters["arm"]]))
    regret = np.mean([0.35 - rates[trial.parameters["arm"]] for trial in study.trials])
    assert regret < (0.25 + 0.15) / 3 / 4
    assert study.best_predicted().parameters == {"arm": "c"}
    assert study.predict([{"arm": "c"}])["clicked"].mean == pytest.approx(0.35, abs=0.05)


def test_no_conversions_in_a_small_sample_do_not_rule_an_arm_out():
    assert shares(measured(a=(0.0, 0.0), b=(0.05, 0.05), c=(0.05, 0.05)))[0] > 0.05


def test_constraints_several_objectives_and_failures():
    results = {"a": (3, 9), "b": (2, 1), "c": (1, 5)}
    results = {arm: {"gain": (g, 0.01), "delay": (d, 0.01)} for arm, (g, d) in results.items()}
    assert shares(measured(None, ["delay <= 6"], **results))[1] == 1
    assert shares(measured(None, ["delay <= 0"], **results))[1] == 1  # misses by least
    both = shares(measured({"gain": "max", "delay": "min"}, **results))
    assert both[:2].min() > 0.1 and both[2] == 0

    study = kr.Study(ARMS, {"gain": "max"}, seed=0)
    for trial in study.ask(12):
        study.tell(trial, np.nan if trial.parameters["arm"] == "a" else trial.number % 2)
    assert shares(study)[0] == 0


def test_explore_keeps_every_arm_measured():
    study = kr.Study(ARMS, {"gain": "max"}, seed=0, strategy=Bandit(explore=0.3))
    for value, arm in enumerate("abc"):
        study.attach({"arm": arm}, (value, 0.001))
    np.testing.assert_allclose(shares(study), [0.1, 0.1, 0.8], atol=0.01)


def test_a_stored_test_keeps_its_control_and_needs_no_tensorflow(tmp_path):
    study = kr.Study(ARMS, {"gain": "max"}, directory=tmp_path)
    for trial in study.ask(9):
        study.tell(trial, trial.number)
    code = (
        "import sys, keras_revopt as kr; study = kr.Study.load(sys.argv[1]);"
        "assert len(study.ask(5)) == 5 and kr.analysis.arm_effects(study)[1].is_control;"
        "assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_the_plot_and_the_report_show_the_effects(tmp_path):
    study = measured(a=(1.1, 0.01), b=(1.0, 0.01), c=(0.7, 0.01))
    figure = plot_arm_effects(study)
    assert figure.layout.yaxis.ticktext == ("arm = c", "arm = b (control)", "arm = a")
    np.testing.assert_allclose(figure.data[1].x, [-0.3, 0, 0.1], atol=0.005)
    assert plot_arm_effects(study, control={"arm": "c"}).data[1].x[0] == 0
    assert "against the control" in kr.report(study, tmp_path / "r.html", verbose=0).read_text()
    assert not plot_arm_effects(measured()).data
    # Beside a control of zero there is no relative effect, so the plot shows differences.
    zero = measured(a=(2.0, 0.01), b=(0.0, 0.01))
    assert np.isnan(arm_effects(zero)[0].relative_effect)
    assert max(plot_arm_effects(zero).data[1].x) == pytest.approx(2, abs=0.01)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="'control' must be one of"):
        kr.Study([one_of("arm", ["a", "b"], control="z")], {"gain": "max"})
    for extra in (between("x"), between("x", 1, 1000)):
        with pytest.raises(ValueError, match="at most 1000 arms"):
            kr.Study([*ARMS, extra], {"gain": "max"}).ask()
    with pytest.raises(ValueError, match="must be one of the arms"):
        arm_effects(measured(a=1.0), control={"arm": "z"})
    with pytest.raises(ValueError, match="No arm has a result"):
        arm_effects(measured())
    with pytest.raises(ValueError, match="share from 0 to 1"):
        Bandit(explore=2)
