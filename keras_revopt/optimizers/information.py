"""How much information an optimizer's step destroys."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_revopt.arithmetic import floating
from keras_revopt.optimizers.base import RuleOptimizer
from keras_revopt.rules import GRADIENT, WEIGHT, Scale


def information_loss(
    optimizer: Any,
    loss_fn: Callable[[], Any] | None = None,
    variables: Sequence[Any] | None = None,
    probes: int = 16,
    seed: int = 0,
) -> float:
    """The bits that the next update destroys: -log2|det J|, over all weights and slots.

    An explicit rule has a closed form, which no gradient enters. Where the weight's move reads the
    gradient (plain SGD, Nesterov, RMSprop without momentum), the curvature enters too, and is
    estimated from Hessian-vector products by stochastic Lanczos quadrature. Negative curvature can
    make the result negative. What overwrites state (AMSGrad, constraints) gives infinity.

    Args:
        optimizer: One from `keras_revopt.optimizers`. Its state does not change.
        loss_fn: Takes no arguments and returns the batch's loss. Explicit rules need none.
        variables: The weights, if not those that the optimizer was built on.
        probes: Random vectors to average over; each costs up to 20 Hessian-vector products.
        seed: Draws the probes.

    Example:
        >>> optimizer = kr.optimizers.SGD(momentum=0.5)
        >>> information_loss(optimizer, variables=[keras.Variable(np.zeros(10))])
        10.0
    """
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if not isinstance(optimizer, RuleOptimizer):
        raise ValueError(
            "Argument `optimizer` must come from `keras_revopt.optimizers`. Received: "
            f"{type(optimizer).__module__}.{type(optimizer).__name__}."
        )
    if not optimizer.built:
        if variables is None:
            raise ValueError("The optimizer is not built yet, so pass `variables`.")
        optimizer.build(variables)
    variables = list(optimizer._trainable_variables if variables is None else variables)
    optimizer._check_variables_are_known(variables)
    if not optimizer.rule.invertible or any(v.constraint is not None for v in variables):
        return math.inf

    indices = [optimizer._get_variable_index(variable) for variable in variables]
    scalars = optimizer._scalars(optimizer.learning_rate, tf.float64)
    explicit, bits = optimizer.rule.explicit, 0.0
    for index, variable in zip(indices, variables, strict=True):
        rule = optimizer._rule_for(index)
        moves = rule.moves if explicit else rule.slot_moves
        factors = [float(move.factor(scalars)) for move in moves if isinstance(move, Scale)]
        factors += [optimizer.ema_momentum] if optimizer.use_ema else []
        lost = sum(-math.log2(abs(factor)) if factor else math.inf for factor in factors)
        bits += math.prod(variable.shape) * lost
    if explicit:
        return bits

    if loss_fn is None:
        raise ValueError(
            "This rule's loss of information depends on the curvature, so pass `loss_fn`."
        )
    if not (isinstance(probes, int) and probes >= 1):
        raise ValueError(f"Argument `probes` must be a positive integer. Received: {probes!r}")
    for name in ("clipnorm", "clipvalue", "global_clipnorm", "gradient_accumulation_steps"):
        if getattr(optimizer, name):
            raise ValueError(f"The estimate for an implicit rule does not cover `{name}`.")
    product, size = _weight_jacobian(optimizer, indices, loss_fn)
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (probes, size))
    return bits - float(np.mean([_log2_quadratic_form(product, probe) for probe in signs]))


def _weight_jacobian(
    optimizer: Any, indices: Sequence[int], loss_fn: Callable[[], Any]
) -> tuple[Callable[[np.ndarray], np.ndarray], int]:
    """Products with a symmetric matrix that has the determinant of d(new weight)/d(weight).

    With the new slots held fixed that derivative is `A - D H`, for diagonal A and D.
    """
    registers = [optimizer._kept.registers[index] for index in indices]
    weights = [named[WEIGHT] for named in registers]
    zero = tf.UnconnectedGradients.ZERO
    with tf.GradientTape(persistent=True) as outer:
        with tf.GradientTape() as inner:
            loss = loss_fn()
        gradients = inner.gradient(loss, weights, unconnected_gradients=zero)
        gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]

    keeps, rates = [], []
    for index, named, gradient in zip(indices, registers, gradients, strict=True):
        rule = optimizer._rule_for(index)
        values = optimizer._scalars(optimizer.learning_rate, gradient.dtype)
        values.update({name: tf.convert_to_tensor(v) for name, v in named.items()})
        values = floating.apply(rule.slot_moves, {**values, GRADIENT: gradient})
        with tf.GradientTape() as tape:
            tape.watch([values[WEIGHT], gradient])
            moved = floating.apply(rule.weight_moves, values)[WEIGHT]
        keep, slope = tape.gradient(moved, [values[WEIGHT], gradient], unconnected_gradients=zero)
        keeps.append(keep)
        rates.append(-slope)

    def flat(tensors: Sequence[Any]) -> np.ndarray:
        return np.concatenate([np.ravel(tf.convert_to_tensor(t)) for t in tensors]).astype(float)

    keep, rate = flat(keeps), flat(rates)
    if (rate < 0).any():
        raise ValueError("The estimate needs a rule whose weight moves against the gradient.")
    root, ends = np.sqrt(rate), np.cumsum([math.prod(weight.shape) for weight in weights])

    def product(vector: np.ndarray) -> np.ndarray:
        parts = zip(np.split(root * vector, ends[:-1]), weights, strict=True)
        along = [tf.cast(part.reshape(weight.shape), weight.dtype) for part, weight in parts]
        curved = outer.gradient(gradients, weights, along, unconnected_gradients=zero)
        return keep * vector - root * flat(curved)

    return product, len(keep)


def _log2_quadratic_form(product: Callable[[np.ndarray], np.ndarray], probe: np.ndarray) -> float:
    """`probe . log2|M| probe`, from at most 20 Lanczos steps."""
    basis, images = [probe / np.linalg.norm(probe)], []
    while True:
        images.append(product(basis[-1]))
        rest = images[-1]
        for _ in range(2):  # Twice, since once leaves rounding errors as large as what remains.
            rest = rest - (np.array(basis) @ rest) @ np.array(basis)
        if len(basis) == 20 or not np.linalg.norm(rest) > 1e-7:
            break
        basis.append(rest / np.linalg.norm(rest))
    small = np.array(basis) @ np.array(images).T
    if not np.isfinite(small).all():
        return math.nan
    if np.abs(small - small.T).max() > 1e-2 * np.abs(small - np.eye(len(small))).max() + 1e-6:
        raise ValueError(
            "TensorFlow's second derivative of this loss is not symmetric, so it is wrong. "
            "Bilinear resizing is a known cause."
        )
    eigenvalues, vectors = np.linalg.eigh((small + small.T) / 2)
    return len(probe) * float(vectors[0] ** 2 @ np.log2(np.abs(eigenvalues)))
