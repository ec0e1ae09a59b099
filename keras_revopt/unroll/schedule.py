"""A learned table of rates as a schedule for ordinary `compile` and `fit`."""

from typing import Any

import keras
import numpy as np


@keras.saving.register_keras_serializable("keras_revopt")
class LearnedSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """One learning rate for each step. Past the end, the last one holds.

    Args:
        rates: `[steps]`.

    Example:
        >>> optimizer = keras.optimizers.SGD(LearnedSchedule([0.1, 0.3, 0.05]), momentum=0.9)
    """

    def __init__(self, rates: Any) -> None:
        array = np.asarray(rates, float)
        if array.ndim == 2 and array.shape[1] == 1:
            array = array[:, 0]
        if array.ndim != 1 or not array.size or not np.isfinite(array).all():
            raise ValueError(
                "A Keras optimizer takes one finite rate per step: shape [steps]. Received: shape "
                f"{list(array.shape)}. To train with rates per variable, use "
                "`trainer.train(...).apply_to(model)`."
            )
        self.rates = array.tolist()

    def __call__(self, step: Any) -> Any:
        rates = keras.ops.convert_to_tensor(np.array(self.rates, keras.config.floatx()))
        step = keras.ops.minimum(keras.ops.cast(step, "int32"), len(self.rates) - 1)
        return keras.ops.take(rates, step)

    def get_config(self) -> dict[str, Any]:
        return {"rates": self.rates}
