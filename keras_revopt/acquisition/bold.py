"""Expected improvement for searches in which a miss is cheap."""

from dataclasses import dataclass

from keras_revopt.acquisition.base import Incumbent
from keras_revopt.acquisition.functions import LogNoisyExpectedImprovement
from keras_revopt.surrogates.backend import Tensor


@dataclass(frozen=True)
class BoldImprovement(LogNoisyExpectedImprovement):
    """Prefers a chance of a large gain to a sure small one.

    Args:
        power: the gain is raised to it before the draws are averaged.
        margin: gains count from this far beyond the best, in deviations of the warped results.
    """

    power: float = 1.0
    margin: float = 0.0

    def utility(self, samples: Tensor, prepared: Incumbent) -> Tensor:
        return self.power * super().utility(samples + self.margin, prepared)
