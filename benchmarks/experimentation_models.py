"""Held-out likelihood of the deep surrogates, and the bandit's regret."""

import numpy as np
from scipy.stats import norm

import keras_revopt as kr

NOISE = 0.02
# Each is smooth in one region and abrupt in another: its columns, its results, and itself.
UNEVEN = {
    "step, 1 column": (1, 40, lambda x: np.sin(5 * x[:, 0]) / 3 + (x[:, 0] > 0.6)),
    "chirp, 1 column": (1, 50, lambda x: np.sin(30 * (x[:, 0] - 0.9) ** 4) * np.cos(2 * x[:, 0])),
    "cliff, 2 columns": (2, 80, lambda x: x[:, 0] ** 2 + np.tanh(40 * (x[:, 1] - x[:, 0] ** 2))),
    "divergence, 4 columns": (
        4,
        120,
        lambda x: np.where(x[:, 0] + x[:, 1] / 2 > 1, 2.0, ((x - 0.55) ** 2).sum(1)),
    ),
}
ARMS, BATCHES, USERS = 10, 20, 500


def sample(name, seed):
    """Points and noisy values: some to fit, and 500 to predict."""
    columns, count, function = UNEVEN[name]
    rng = np.random.default_rng(seed)
    points = rng.random((count + 500, columns))
    values = function(points) + rng.normal(0, NOISE, len(points))
    return points[:count], values[:count], points[count:], values[count:]


def our_log_likelihood(surrogate, points, values, new_points, new_values):
    """The mean log density of the new values in their own units, so the warp's slope counts."""
    fit = surrogate.fit(kr.surrogates.Observations(points, values), None, kr.surrogates.Backend())
    mean, variance = fit.marginals(new_points)
    low, high = (fit.to_warped(new_values + shift) for shift in (-1e-6, 1e-6))
    density = norm.logpdf((low + high) / 2, mean, np.sqrt(variance + fit.noise))
    # A value beyond the warp's range has no density. It is charged as one in a million.
    return np.where(high > low, density + np.log((high - low) / 2e-6 + 1e-300), -13.8).mean()


def botorch_log_likelihood(points, values, new_points, new_values):
    import torch
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from gpytorch.mlls import ExactMarginalLogLikelihood

    model = SingleTaskGP(torch.tensor(points), torch.tensor(values)[:, None])
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        posterior = model.posterior(torch.tensor(new_points), observation_noise=True)
        return norm.logpdf(new_values, posterior.mean[:, 0], posterior.variance[:, 0] ** 0.5).mean()


def bandit_regret(allocate, seed):
    """The conversions lost, against always showing the best of ten arms of 2% to 12%.

    `allocate(seed)` is a generator that yields each arm's users, and is sent its conversions.
    """
    rng = np.random.default_rng(seed)
    rates, allocator = rng.uniform(0.02, 0.12, ARMS), allocate(seed)
    users, lost = next(allocator), 0.0
    for _ in range(BATCHES):
        lost += users @ (rates.max() - rates)
        users = allocator.send(rng.binomial(users, rates))
    return lost


def even(seed):
    while True:
        yield np.full(ARMS, USERS // ARMS)


def our_bandit(seed):
    """A trial is one user."""
    arms = {"name": "arm", "type": "choice", "values": list(range(ARMS)), "control": 0}
    study = kr.Study([arms], {"converted": "max"}, seed=seed)
    while True:
        trials = study.ask(USERS)
        left = yield np.bincount([trial.parameters["arm"] for trial in trials], minlength=ARMS)
        for trial in trials:
            left[trial.parameters["arm"]] -= 1
            study.tell(trial, float(left[trial.parameters["arm"]] >= 0))


def ax_bandit(seed):
    """Ax's empirical Bayes Thompson sampler, given each arm's rate so far and its error."""
    from ax.generators.discrete.eb_thompson import EmpiricalBayesThompsonSampler
    from ax.utils.stats.statstools import agresti_coull_sem

    np.random.seed(seed)
    rng, arms = np.random.default_rng([seed, 1]), [[arm] for arm in range(ARMS)]
    users, (shown, converted) = np.full(ARMS, USERS // ARMS), np.zeros((2, ARMS))
    while True:
        converted += yield users
        shown += users
        sampler = EmpiricalBayesThompsonSampler(min_weight=0.0)
        variances = agresti_coull_sem(converted, shown) ** 2
        sampler.fit([arms], [converted / shown], [variances], [list(range(ARMS))], ["converted"])
        chosen, weights, _ = sampler.gen(ARMS, [list(range(ARMS))], np.ones((1, 1)))
        users = rng.multinomial(USERS, np.bincount(np.ravel(chosen), weights, ARMS) / sum(weights))
