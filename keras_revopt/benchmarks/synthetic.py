"""Test functions with known optima. Those whose optimum is usually central are shifted."""

import math
from collections.abc import Sequence

import numpy as np

from keras_revopt.benchmarks.problem import Metrics, Parameters, Problem, between, floats, one_of

_HARTMANN_DEPTHS = np.array([1.0, 1.2, 3.0, 3.2])
_HARTMANN_WIDTHS = {
    3: np.array([[3, 10, 30], [0.1, 10, 35], [3, 10, 30], [0.1, 10, 35]]),
    6: np.array(
        [
            [10, 3, 17, 3.5, 1.7, 8],
            [0.05, 10, 17, 0.1, 8, 14],
            [3, 3.5, 1.7, 10, 17, 8],
            [17, 8, 0.05, 10, 0.1, 14],
        ]
    ),
}
_HARTMANN_CENTRES = {
    3: np.array([[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]]),
    6: np.array(
        [
            [1312, 1696, 5569, 124, 8283, 5886],
            [2329, 4135, 8307, 3736, 1004, 9991],
            [2348, 1451, 3522, 2883, 3047, 6650],
            [4047, 8828, 8732, 5743, 1091, 381],
        ]
    ),
}
_HARTMANN6_OPTIMUM = -3.32236801141552
HIDDEN_COORDINATES = (7, 23, 41, 58, 76, 94)


def _vector(p: Parameters, coordinates: int | Sequence[int]) -> np.ndarray:
    indices = range(1, coordinates + 1) if isinstance(coordinates, int) else coordinates
    return np.array([p[f"x{i}"] for i in indices])


def off_centre(size: int) -> np.ndarray:
    """A fixed point of [-1, 1]^size, between 0.25 and 0.7 from the centre in each coordinate."""
    index = np.arange(1, size + 1)
    return (-1.0) ** index * (0.25 + 0.45 * (index * 0.618034 % 1))


def _branin(x1: float, x2: float) -> float:
    valley = x2 - 5.1 / (4 * math.pi**2) * x1**2 + 5 / math.pi * x1 - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x1) + 10


def _hartmann(x: np.ndarray) -> float:
    distances = _HARTMANN_WIDTHS[x.size] * (x - 1e-4 * _HARTMANN_CENTRES[x.size]) ** 2
    return -_HARTMANN_DEPTHS @ np.exp(-distances.sum(axis=1))


def _rosenbrock(p: Parameters) -> float:
    x = _vector(p, 4)
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def _ackley(p: Parameters) -> float:
    x = _vector(p, 20) - 5 * off_centre(20)
    funnel = 20 * np.exp(-0.2 * np.sqrt(np.mean(x**2)))
    return 20 + math.e - funnel - np.exp(np.mean(np.cos(2 * math.pi * x)))


def _styblinski_tang(p: Parameters) -> float:
    x = _vector(p, 3)
    return np.sum(x**4 - 16 * x**2 + 5 * x) / 2


def _mixed(p: Parameters) -> float:
    """Bowls whose place and floor depend on two choices, in a log float and an integer."""
    centre, floor = {"a": (0.2, 0.6), "b": (0.75, 0.0), "c": (0.5, 0.3), "d": (0.9, 1.0)}[p["kind"]]
    best_log_rate = -3.5 if p["switch"] == "on" else -2.0
    return (
        floor
        + 0.4 * (p["switch"] == "off")
        + 4 * (p["x1"] - centre) ** 2
        + 0.3 * (math.log10(p["rate"]) - best_log_rate) ** 2
        + ((p["count"] - 12) / 6) ** 2
    )


def _conditional(p: Parameters) -> float:
    """Three branches with their own parameters, and one that all share."""
    if p["branch"] == "flat":
        own = 0.5 + 0.3 * (p["x2"] - 0.3) ** 2
    elif p["branch"] == "deep":
        own = 3 * (p["x3"] - 0.8) ** 2 + 2 * (p["x4"] - 0.25) ** 2
    else:
        own = 0.25 + (p["x5"] - 0.15) ** 2 + 0.2 * math.sin(6 * (p["x5"] - 0.15)) ** 2
    return own + 2 * (p["x1"] - 0.72) ** 2


def _constrained_hartmann(p: Parameters) -> Metrics:
    x = _vector(p, 6)
    return {"loss": _hartmann(x), "norm": float(np.linalg.norm(x))}


def _branin_currin(p: Parameters) -> Metrics:
    u, v = p["x1"], p["x2"]
    damping = 1 - math.exp(-1 / (2 * v)) if v > 0 else 1.0
    ratio = np.polyval([2300, 1900, 2092, 60], u) / np.polyval([100, 500, 4, 20], u)
    return {"branin": _branin(15 * u - 5, 15 * v), "currin": float(damping * ratio)}


def _dtlz2(p: Parameters) -> Metrics:
    x = _vector(p, 6)
    radius = 1 + np.sum((x[1:] - 0.5 - 0.4 * off_centre(5)) ** 2)
    angle = x[0] * math.pi / 2
    return {"f1": radius * math.cos(angle), "f2": radius * math.sin(angle)}


PROBLEMS = [
    Problem(
        "branin",
        floats([(-5, 10), (0, 15)]),
        lambda p: _branin(p["x1"], p["x2"]),
        trials=30,
        optimum=5 / (4 * math.pi),
    ),
    Problem(
        "hartmann6",
        floats([(0, 1)] * 6),
        lambda p: _hartmann(_vector(p, 6)),
        trials=60,
        optimum=_HARTMANN6_OPTIMUM,
    ),
    Problem(
        "noisy-hartmann3",
        floats([(0, 1)] * 3),
        lambda p: _hartmann(_vector(p, 3)),
        trials=24,
        optimum=-3.86277978733267,
        noise={"loss": 0.1},
    ),
    Problem(
        "mixed5",
        [
            *floats([(0, 1)]),
            between("rate", 1e-5, 1.0, log=True),
            between("count", 1, 16),
            one_of("kind", ["a", "b", "c", "d"]),
            one_of("switch", ["off", "on"]),
        ],
        _mixed,
        trials=27,
    ),
    Problem("rosenbrock4", floats([(-5, 10)] * 4), _rosenbrock, trials=30),
    Problem("ackley20", floats([(-5, 5)] * 20), _ackley, trials=45),
    Problem(
        "noisy-styblinski3",
        floats([(-5, 5)] * 3),
        _styblinski_tang,
        trials=27,
        optimum=-3 * 39.1661657037715,
        noise={"loss": 3.0},
    ),
    Problem(
        "conditional6",
        [
            one_of("branch", {"flat": ["x2"], "deep": ["x3", "x4"], "wavy": ["x5"]}),
            *floats([(0, 1)] * 5),
        ],
        _conditional,
        trials=27,
    ),
    Problem(
        "constrained-hartmann6",
        floats([(0, 1)] * 6),
        _constrained_hartmann,
        trials=40,
        optimum=_HARTMANN6_OPTIMUM,
        limits={"norm": 1.0},
    ),
    Problem(
        "hidden-hartmann6",
        floats([(0, 1)] * 100),
        lambda p: _hartmann(_vector(p, HIDDEN_COORDINATES)),
        trials=50,
        optimum=_HARTMANN6_OPTIMUM,
    ),
    Problem(
        "branin-currin",
        floats([(0, 1)] * 2),
        _branin_currin,
        trials=30,
        optimum=59.41,
        noise={"branin": 3.0, "currin": 0.13},
        objectives=("branin", "currin"),
        reference=(18.0, 6.0),
    ),
    Problem(
        "dtlz2",
        floats([(0, 1)] * 6),
        _dtlz2,
        trials=30,
        optimum=1.1**2 - math.pi / 4,
        noise={"f1": 0.02, "f2": 0.02},
        objectives=("f1", "f2"),
        reference=(1.1, 1.1),
    ),
]
