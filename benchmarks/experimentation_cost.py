"""What fidelities, early stopping and related studies save, on a real Keras task."""

import functools
from dataclasses import replace

import numpy as np
from experimentation_task import EPOCHS, PARAMETERS
from search_peers import PEERS

import keras_revopt as kr
from keras_revopt.benchmarks import Problem
from keras_revopt.benchmarks.problem import between
from keras_revopt.benchmarks.searcher import StudySearcher

TRIALS = 20  # of the full-fidelity search, which sets every method's budget of epochs
BUDGET = TRIALS * EPOCHS
LOSS = {"loss": "min"}


def full(training, seed):
    """Each method yields, for each trial, its epochs and its loss if that was at full fidelity."""
    study = kr.Study(PARAMETERS, LOSS, seed=seed)
    while True:
        (trial,) = study.ask()
        yield EPOCHS, study.tell(trial, training.loss(trial.parameters)).metrics["loss"]


def multi_fidelity(training, seed):
    epochs = between("epochs", 1, EPOCHS, log=True) | {"is_fidelity": True}
    study = kr.Study([*PARAMETERS, epochs], LOSS, seed=seed)
    while True:
        (trial,) = study.ask()
        count = trial.parameters["epochs"]
        study.tell(trial, loss := training.loss(trial.parameters, count))
        yield count, loss if count == EPOCHS else np.inf


def early_stopping(training, seed):
    study = kr.Study(PARAMETERS, LOSS, seed=seed)
    while True:
        (trial,) = study.ask()
        for epoch, loss in enumerate(training.curve(trial.parameters), 1):
            study.report(trial, epoch, loss)
            if epoch < EPOCHS and study.should_stop(trial):
                study.stop(trial)
                yield epoch, np.inf
                break
        else:
            yield EPOCHS, study.tell(trial, loss).metrics["loss"]


def peer_full(name, training, seed):
    peer = PEERS[name](Problem("digits", PARAMETERS, training.loss, TRIALS), seed)
    while True:
        peer.tell({"loss": (loss := training.loss(peer.ask(1)[0]))}, None)
        yield EPOCHS, loss


def optuna_pruning(pruner, training, seed):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        study_name=str(seed),  # Hyperband draws its brackets from the name
        sampler=optuna.samplers.GPSampler(seed=seed),
        pruner=getattr(optuna.pruners, pruner)(),
    )
    while True:
        trial = study.ask()
        for p in PARAMETERS:
            trial.suggest_float(p["name"], *p["bounds"], log=p["log_scale"])
        for epoch, loss in enumerate(training.curve(trial.params), 1):
            trial.report(loss, epoch)
            if epoch < EPOCHS and trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                yield epoch, np.inf
                break
        else:
            yield EPOCHS, study.tell(trial, loss).value


SAVERS = {"full fidelity": full, "multi-fidelity": multi_fidelity, "early stopping": early_stopping}
PEER_SAVERS = {
    "ax, full fidelity": functools.partial(peer_full, "ax"),
    "optuna, median pruner": functools.partial(optuna_pruning, "MedianPruner"),
    "optuna, Hyperband": functools.partial(optuna_pruning, "HyperbandPruner"),
}


def by_epoch(method, training, seed, budget):
    """A `Run` whose trials are epochs."""
    spent, improvements = 0, []
    for epochs, loss in method(training, seed):
        spent += epochs
        if spent <= budget and loss < (improvements[-1][1] if improvements else np.inf):
            improvements.append([spent, round(loss, 6)])
        if spent >= budget:
            break
    return kr.benchmarks.Run("digits", "", seed, budget, improvements=improvements)


def moved(problem, shift, factor):
    """`problem` with its optimum `shift` of each range away, and its loss times `factor`."""
    space = kr.Study(problem.parameters, LOSS).space
    offset = shift * (-1.0) ** np.arange(space.width)

    def function(parameters):
        (other,) = space.decode(space.encode([parameters]) + offset)
        return factor * problem.evaluate(other)["loss"]

    return replace(problem, function=function)


def mirrored(problem):
    """An unrelated task that misleads: `problem` with every range turned round."""
    space = kr.Study(problem.parameters, LOSS).space
    return replace(
        problem, function=lambda p: problem.function(space.decode(1 - space.encode([p]))[0])
    )


def earlier(source, seed):
    """The default search of `source`, with a seed of its own."""
    searcher = StudySearcher(source, 1000 + seed)
    for _ in range(source.trials):
        searcher.tell(source.evaluate(searcher.ask(1)[0]), None)
    return searcher.study


def warm_started(source):
    """A `Searcher` class that has a search of `source` as its related study."""

    class WarmStarted(StudySearcher):
        def __init__(self, problem, seed):
            super().__init__(problem, seed)
            self.study = kr.Study(
                problem.parameters, LOSS, seed=seed, related=[earlier(source, seed)]
            )

    return WarmStarted


def botorch_warm_started(source):
    """The same with BoTorch's `MultiTaskGP` and qLogNEI, after the same three first trials."""

    class MultiTask(warm_started(source)):
        def ask(self, count):
            history = self.study.history()
            if len(history.trials) < 3:
                return super().ask(1)
            self.next = history.space.decode(_botorch_suggestion(history))[0]
            return [self.next]

        def tell(self, metrics, gradients):
            return (
                super().tell(metrics, None)
                if self._pending
                else self.study.attach(self.next, metrics)
            )

    return MultiTask


def _botorch_suggestion(history):
    import torch
    from botorch.acquisition.logei import qLogNoisyExpectedImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import MultiTaskGP
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood

    torch.manual_seed(history.seed)
    tasks = [history, *history.related]
    x = np.concatenate([np.c_[t.points, np.full(len(t.points), i)] for i, t in enumerate(tasks)])
    y = np.concatenate([t.scores for t in tasks])
    model = MultiTaskGP(torch.tensor(x), torch.tensor(y), task_feature=-1, output_tasks=[0])
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    acquisition = qLogNoisyExpectedImprovement(model, torch.tensor(history.points))
    bounds = torch.tensor([[0.0], [1.0]]).double().repeat(1, history.space.width)
    return optimize_acqf(acquisition, bounds, 1, num_restarts=10, raw_samples=256)[0].numpy()
