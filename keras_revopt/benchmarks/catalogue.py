"""The problems that ship with the package, by name."""

from keras_revopt.benchmarks import estimators, synthetic
from keras_revopt.benchmarks.problem import Problem

PROBLEMS = {problem.name: problem for problem in [*synthetic.PROBLEMS, *estimators.PROBLEMS]}


def find(problem: Problem | str) -> Problem:
    """Looks a name up, and passes a `Problem` through."""
    if isinstance(problem, Problem):
        return problem
    if problem not in PROBLEMS:
        raise ValueError(f"Unknown problem {problem!r}. Choose from: {', '.join(PROBLEMS)}.")
    return PROBLEMS[problem]
