"""The rules of SGD, Adam and RMSprop, in the forms that Keras gives them."""

from typing import Any

import keras
import tensorflow as tf

from keras_revopt.rules.moves import Add, Move, Overwrite, Rule, Scale, Slot


def check_backend() -> None:
    if keras.config.backend() != "tensorflow":
        raise ImportError(
            "keras-revopt's optimizers and trainer need Keras's TensorFlow backend. Received: "
            f"{keras.config.backend()!r}. Set KERAS_BACKEND=tensorflow before importing keras."
        )


def sgd(momentum: bool, nesterov: bool = False) -> Rule:
    """`velocity = momentum * velocity - learning_rate * gradient; weight += velocity`."""

    def descent(gradient: Any, learning_rate: Any) -> Any:
        return -learning_rate * gradient

    def look_ahead(velocity: Any, gradient: Any, momentum: Any, learning_rate: Any) -> Any:
        return momentum * velocity - learning_rate * gradient

    if not momentum:
        return Rule([], [Add("weight", descent)])
    return Rule(
        [Slot("velocity")],
        [
            Scale("velocity", lambda momentum: momentum),
            Add("velocity", descent),
            Add("weight", look_ahead if nesterov else lambda velocity: velocity),
        ],
    )


def adam(amsgrad: bool = False) -> Rule:
    """`weight -= rate * mean / (sqrt(square) + epsilon)`, with the rate corrected for bias."""
    # The quanta follow epsilon, since it sets the smallest denominator.
    slots = [
        Slot("mean", lambda epsilon: epsilon * 2.0**-16),
        Slot("square", lambda epsilon: epsilon**2 * 2.0**-28, wide=True),
    ]
    moves: list[Move] = [
        Scale("mean", lambda beta_1: beta_1),
        Add("mean", lambda gradient, beta_1: (1 - beta_1) * gradient),
        Scale("square", lambda beta_2: beta_2),
        Add("square", lambda gradient, beta_2: (1 - beta_2) * tf.square(gradient)),
    ]

    def update(
        mean: Any,
        square: Any,
        learning_rate: Any,
        beta_1: Any,
        beta_2: Any,
        epsilon: Any,
        step: Any,
    ) -> Any:
        rate = learning_rate * tf.sqrt(1 - beta_2**step) / (1 - beta_1**step)
        # The floor keeps the root's derivative finite where a unit is dead.
        return -rate * mean / (tf.sqrt(tf.maximum(square, 1e-32)) + epsilon)

    if not amsgrad:
        return Rule(slots, [*moves, Add("weight", update)])
    return Rule(
        [*slots, Slot("peak")],
        [
            *moves,
            Overwrite("peak", lambda peak, square: tf.maximum(peak, square)),
            Add(
                "weight",
                lambda mean, peak, learning_rate, beta_1, beta_2, epsilon, step: update(
                    mean, peak, learning_rate, beta_1, beta_2, epsilon, step
                ),
            ),
        ],
    )


def rmsprop(momentum: bool, centered: bool = False) -> Rule:
    """`weight -= learning_rate * gradient / sqrt(square + epsilon)`, through a velocity or not."""
    slots = [Slot("square", lambda epsilon: epsilon * 2.0**-30, wide=True)]
    moves: list[Move] = [
        Scale("square", lambda rho: rho),
        Add("square", lambda gradient, rho: (1 - rho) * tf.square(gradient)),
    ]

    def plain(gradient: Any, square: Any, learning_rate: Any, epsilon: Any) -> Any:
        return learning_rate * gradient / tf.sqrt(square + epsilon)

    def by_variance(gradient: Any, square: Any, mean: Any, learning_rate: Any, epsilon: Any) -> Any:
        return plain(gradient, square - tf.square(mean), learning_rate, epsilon)

    if centered:
        slots.append(Slot("mean", lambda epsilon: epsilon**0.5 * 2.0**-26))
        moves += [
            Scale("mean", lambda rho: rho),
            Add("mean", lambda gradient, rho: (1 - rho) * gradient),
        ]
    if momentum:
        moves += [
            Scale("velocity", lambda momentum: momentum),
            Add("velocity", by_variance if centered else plain),
            Add("weight", lambda velocity: -velocity),
        ]
        return Rule([*slots, Slot("velocity")], moves)
    if centered:
        descent = Add(
            "weight",
            lambda gradient, square, mean, learning_rate, epsilon: by_variance(
                gradient, square, mean, -learning_rate, epsilon
            ),
        )
    else:
        descent = Add(
            "weight",
            lambda gradient, square, learning_rate, epsilon: plain(
                gradient, square, -learning_rate, epsilon
            ),
        )
    return Rule(slots, [*moves, descent])


def rule_of(optimizer: keras.optimizers.Optimizer, with_momentum: bool = False) -> Rule:
    """The rule of a Keras optimizer, without weight decay.

    Args:
        optimizer: One with a `rule` attribute, or Keras's SGD, Adam, AdamW or RMSprop.
        with_momentum: Include the velocity even though the optimizer's momentum is zero.
    """
    stock = keras.optimizers
    own = getattr(optimizer, "rule", None)
    has_own = isinstance(own, Rule)
    if has_own and (not with_momentum or getattr(optimizer, "momentum", None) != 0):
        return own  # type: ignore[return-value]

    def is_a(namesake: type) -> bool:
        unchanged = type(optimizer).update_step is namesake.update_step  # type: ignore[attr-defined]
        return isinstance(optimizer, namesake) and (has_own or unchanged)

    if is_a(stock.SGD):
        return sgd(with_momentum or optimizer.momentum > 0, optimizer.nesterov)
    if is_a(stock.Adam):
        return adam(optimizer.amsgrad)
    if is_a(stock.RMSprop):
        return rmsprop(with_momentum or optimizer.momentum > 0, optimizer.centered)
    if has_own:
        return own  # type: ignore[return-value]
    raise ValueError(
        "The optimizer must be SGD, Adam, AdamW or RMSprop, from Keras or keras_revopt, or be "
        f"written as a keras_revopt rule. Received: {type(optimizer).__name__}."
    )
