"""A task's training run as a bare compiled loop: the cheapest trial that a peer could have.

It is compiled once for each architecture, and shares no code with the unrolled trainer.
"""

import keras
import tensorflow as tf


def _momentum(weight, velocity, unused, gradient, rate, step, h):
    velocity = h["momentum"] * velocity - rate * gradient
    return weight + velocity, velocity, unused


def _adam(weight, mean, square, gradient, rate, step, h):
    weight -= weight * h.get("weight_decay", 0.0) * rate
    mean += (gradient - mean) * (1 - h["beta_1"])
    square += (gradient * gradient - square) * (1 - h["beta_2"])
    rate *= tf.sqrt(1 - h["beta_2"] ** step) / (1 - h["beta_1"] ** step)
    return weight - rate * mean / (tf.sqrt(square) + 1e-7), mean, square


def compile_training(task, model):
    """Returns a function from the trainer's hyperparameters to the trained weights."""
    update = _momentum if isinstance(model.optimizer, keras.optimizers.SGD) else _adam
    x, y = (tf.reshape(part, [-1, task.batch_size, *part.shape[1:]]) for part in task.splits[0])

    def step(index, state, x, y, h):
        weights = state[0]
        x, y = (tf.gather(part, index % x.shape[0]) for part in (x, y))
        with tf.GradientTape() as tape:
            tape.watch(weights)
            prediction = model.stateless_call(weights, [], x, training=True)[0]
            if task.loss:
                loss = tf.reduce_mean(task.loss(y, prediction, h["smoothing"]))
                loss += task.penalty(weights, h["l2"])
            else:
                loss = tf.reduce_mean(tf.square(prediction - y))
        rates = tf.unstack(tf.gather(h["learning_rate"], index))
        count = tf.cast(index + 1, "float32")
        rows = zip(*state, tape.gradient(loss, weights), rates, strict=True)
        moved = [update(*row, count, h) for row in rows]
        return index + 1, [list(column) for column in zip(*moved, strict=True)]

    # XLA's backward convolutions are many times slower inside a compiled loop than outside.
    convolves = any(isinstance(layer, keras.layers.Conv2D) for layer in model.layers)
    body = tf.function(step, jit_compile=True, autograph=False) if convolves else step

    @tf.function(jit_compile=not convolves, autograph=False)
    def train(x, y, h):
        weights = h["initial_weights"]
        zeros = [tf.zeros_like(weight) for weight in weights]
        return tf.while_loop(
            lambda index, state: index < task.steps,
            lambda index, state: body(index, state, x, y, h),
            (0, [weights, zeros, zeros]),
        )[1][0]

    return lambda hyperparameters: train(x, y, hyperparameters)


def compile_loss(model):
    """Returns a function from weights and `(x, y)` to the model's compiled loss."""
    loss = keras.losses.get(model.loss)

    @tf.function(autograph=False, reduce_retracing=True)
    def evaluate(weights, x, y):
        return tf.reduce_mean(loss(y, model.stateless_call(weights, [], x)[0]))

    return lambda weights, data: float(evaluate(weights, *data))
