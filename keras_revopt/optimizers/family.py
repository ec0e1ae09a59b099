"""SGD, Adam, AdamW and RMSprop: Keras's arguments, run by our rules."""

import keras

from keras_revopt import rules
from keras_revopt.optimizers.base import RuleOptimizer

register = keras.saving.register_keras_serializable("keras_revopt")


@register
class SGD(RuleOptimizer, keras.optimizers.SGD):
    @property
    def rule(self) -> rules.Rule:  # type: ignore[override]
        return rules.sgd(self.momentum > 0, self.nesterov)


@register
class Adam(RuleOptimizer, keras.optimizers.Adam):
    @property
    def rule(self) -> rules.Rule:  # type: ignore[override]
        return rules.adam(self.amsgrad)


@register
class AdamW(Adam, keras.optimizers.AdamW):
    pass


@register
class RMSprop(RuleOptimizer, keras.optimizers.RMSprop):
    @property
    def rule(self) -> rules.Rule:  # type: ignore[override]
        return rules.rmsprop(self.momentum > 0, self.centered)
