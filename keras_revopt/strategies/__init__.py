"""What to try next. Names load on first use, so reading a study imports no TensorFlow."""

import importlib
from typing import Any

_HOMES = {
    "Bandit": "bandit",
    "Bayesian": "bayesian",
    "Random": "sampling",
    "Request": "base",
    "Sobol": "sampling",
    "Strategy": "base",
    "default_strategy": "default",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
