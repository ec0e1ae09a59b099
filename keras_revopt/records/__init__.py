"""What a search is about and what it has found, in plain Python and NumPy."""

from keras_revopt.records.goals import Goals, Objective, OutcomeConstraint
from keras_revopt.records.history import History
from keras_revopt.records.parameters import Choice, Parameter, Range
from keras_revopt.records.pareto import non_dominated
from keras_revopt.records.space import Space
from keras_revopt.records.store import StoreError
from keras_revopt.records.trial import Trial

__all__ = [
    "Choice",
    "Goals",
    "History",
    "Objective",
    "OutcomeConstraint",
    "Parameter",
    "Range",
    "Space",
    "StoreError",
    "Trial",
    "non_dominated",
]
