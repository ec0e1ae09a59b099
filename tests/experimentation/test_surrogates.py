"""The sparse, deep and multitask surrogates, each behind the one interface."""

import json

import keras
import numpy as np
import pytest
from scipy.stats import norm

import keras_revopt as kr
from keras_revopt.strategies import Bayesian
from keras_revopt.surrogates import (
    Backend,
    DeepGaussianProcess,
    DeepKernel,
    GaussianProcess,
    MultiTaskGaussianProcess,
    Observations,
    SparseGaussianProcess,
)
from tests.strategies.searches import SQUARE, advance, bowl, lowest, search

NEW = np.random.default_rng(1).random((300, 2))


def wave(x):
    return np.sin(5 * x[:, 0]) * np.cos(3 * x[:, 1])


def ledge(x):
    return x[:, 1] ** 2 + np.tanh(30 * (x[:, 0] + x[:, 1] / 2 - 0.7))


def observe(function, count, noise=0.02, seed=0):
    rng = np.random.default_rng(seed)
    points = rng.random((count, 2))
    return Observations(points, function(points) + rng.normal(0, noise, count))


def multitask(backend):
    return MultiTaskGaussianProcess([GaussianProcess().fit(observe(wave, 30, seed=5), {}, backend)])


@pytest.mark.parametrize(
    "make",
    [
        lambda backend: SparseGaussianProcess(16),
        lambda backend: DeepKernel(steps=30),
        lambda backend: DeepGaussianProcess(steps=30),
        multitask,
    ],
    ids=["sparse", "deep kernel", "deep process", "multitask"],
)
def test_the_contract(make):
    data, surrogate = observe(wave, 25), make(Backend())
    fit = surrogate.fit(data, None, Backend())
    assert type(fit.posterior).__name__ != "ExactPosterior"
    _, mean, covariance = fit.joint(NEW[:20])
    np.testing.assert_allclose(fit.marginals(NEW[:20]), [mean, np.diag(covariance)], atol=1e-8)
    assert np.linalg.eigvalsh(covariance).min() > -1e-8
    assert np.std(fit.predict(NEW)[0] - wave(NEW)) < 0.4 * wave(NEW).std()
    held_mean, held_variance = fit.held_out()
    assert 0.2 < np.std((fit.to_warped(data.values) - held_mean) / held_variance**0.5) < 2.5

    state = json.loads(json.dumps(fit.state))
    np.testing.assert_allclose(
        surrogate.fit(data, state, Backend()).marginals(NEW[:20])[0], mean, atol=0.02
    )
    compiled = Backend(jit_compile=True, dtype="float32")
    found = make(compiled).fit(data, state, compiled)
    np.testing.assert_allclose(found.predict(NEW), fit.predict(NEW), atol=0.05)

    study = search(bowl, 14, strategy=Bayesian(surrogate=surrogate))
    assert lowest(study) < 0.02


def test_with_every_result_inducing_the_sparse_posterior_is_the_textbook_one():
    data = observe(wave, 40, noise=0.2)
    fit = SparseGaussianProcess(64).fit(data, None, Backend())
    points, prior = np.r_[data.points, NEW[:5]], fit.posterior
    kernel = prior.kernel().matrix(points, points).numpy()
    inverse = np.linalg.inv(kernel[:40, :40] + fit.noise * np.eye(40))
    weights = inverse @ (fit.to_warped(data.values) - prior.prior_mean)
    _, mean, covariance = fit.joint(NEW[:5])
    np.testing.assert_allclose(mean, prior.prior_mean + kernel[40:, :40] @ weights, atol=1e-3)
    expected = kernel[40:, 40:] - kernel[40:, :40] @ inverse @ kernel[:40, 40:]
    np.testing.assert_allclose(covariance, expected, atol=1e-4)
    left_out = fit.to_warped(data.values) - weights / np.diag(inverse), 1 / np.diag(inverse)
    np.testing.assert_allclose(fit.held_out(), left_out, atol=2e-3)


def test_the_sparse_process_takes_over_and_uses_all_the_results():
    data = observe(lambda x: (x[:, 0] - 0.8) ** 2 + 2 * (x[:, 1] - 0.3) ** 2, 5000, noise=0.3)
    study = kr.Study(SQUARE, {"loss": "min"}, seed=0)
    study.attach(
        [{"x": x, "y": y, "loss": v} for (x, y), v in zip(data.points, data.values, strict=True)]
    )
    assert bowl(study.ask()[0].parameters) < 0.05
    places = [{"x": x, "y": y} for x, y in NEW]
    mean, deviation = study.predict(places)["loss"]
    errors = mean - [bowl(p) for p in places]
    assert errors.std() < 0.03 and np.mean(abs(errors) < 3 * deviation) > 0.9


def test_a_sparse_search_keeps_improving_on_many_exact_results():
    study = search(bowl, 1100, batch=1100, strategy=kr.strategies.Sobol())
    rows = [trial.parameters | trial.metrics for trial in study.trials]
    resumed = kr.Study(SQUARE, {"loss": "min"}, seed=0)
    resumed.attach(rows)
    assert lowest(advance(resumed, bowl, 4)) < lowest(study) / 3


@pytest.mark.parametrize("surrogate", [DeepKernel(), DeepGaussianProcess()])
def test_deep_surrogates_predict_a_ledge_better(surrogate):
    truth = observe(ledge, 400, seed=7)

    def log_likelihood(surrogate):
        fit = surrogate.fit(observe(ledge, 70), None, Backend())
        mean, variance = fit.marginals(truth.points)  # both have the plain process's warp
        return norm.logpdf(fit.to_warped(truth.values), mean, (variance + fit.noise) ** 0.5).mean()

    assert log_likelihood(surrogate) > log_likelihood(GaussianProcess()) + 0.3


def test_a_users_extractor_resumes_exactly(tmp_path):
    def strategy():
        def extractor(columns):
            hidden = [keras.layers.Dense(6, "gelu"), keras.layers.BatchNormalization()]
            return keras.Sequential([keras.Input((columns,)), *hidden, keras.layers.Dense(2)])

        return Bayesian(surrogate=DeepKernel(extractor, steps=10), initial_trials=9)

    first = strategy()
    unbroken = search(bowl, 12, strategy=first)
    search(bowl, 10, strategy=first, directory=tmp_path)
    assert advance(kr.Study.load(tmp_path, strategy=strategy()), bowl, 2).trials == unbroken.trials


def test_mistakes_and_sizes_past_the_limits_are_refused():
    with pytest.raises(ValueError, match="1 to 20000 results"):
        SparseGaussianProcess().fit(observe(wave, 20_001), None, Backend())
    with pytest.raises(ValueError, match="at most 1000 results"):
        DeepGaussianProcess().fit(observe(wave, 1001), None, Backend())
    with pytest.raises(ValueError, match="from 8 to 2048"):
        SparseGaussianProcess(5000)
    with pytest.raises(ValueError, match="`steps` must be a positive integer"):
        DeepKernel(steps=0)
    with pytest.raises(TypeError, match="a function from the number of columns"):
        DeepKernel(keras.Sequential())
    unbuilt = DeepKernel(lambda columns: keras.Sequential([keras.layers.Dense(2)]))
    with pytest.raises(ValueError, match=r"keras.Input\(\(2,\)\)"):
        unbuilt.fit(observe(wave, 4), None, Backend())
