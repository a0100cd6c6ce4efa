"""The Muon optimizer (Jordan et al., 2024) for convolutions. Keras's version takes only matrices.

A kernel's update is its orthogonalized momentum, whose singular values are about equal, so that
rare directions are learned as fast as common ones. All other weights are updated by Adam.
"""

from typing import Any

import keras
from keras import ops

from millscan.learn.training.keras_adapter import get_momentum, get_variable_index
from millscan.models.keras_backend import FULL_PRECISION_PREFIX

_MOMENTUM = 0.95
# The quintic iteration, with the coefficients of Muon's authors.
_NEWTON_SCHULZ_STEPS, _NEWTON_SCHULZ_COEFFICIENTS = 5, (3.4445, -4.7750, 2.0315)
_ADAM_UPDATE_RMS = 0.2  # Adam's typical update per weight, matched so that both share one rate


class Muon(keras.optimizers.Adam):  # type: ignore[misc]
    """Muon for convolution kernels, and Adam for other weights and for full-precision layers.

    Args:
        learning_rate: A constant or a Keras schedule, used by both update rules.
        orthogonalization_dtype: The dtype of the Newton-Schulz iteration.
        weight_decay: Not applied to biases and normalization parameters.
    """

    def __init__(
        self, learning_rate: Any, orthogonalization_dtype: str, weight_decay: float
    ) -> None:
        super().__init__(
            learning_rate, beta_2=0.99, weight_decay=weight_decay, global_clipnorm=10.0
        )
        self.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
        self._orthogonalization_dtype = orthogonalization_dtype

    def build(self, variables: list[Any]) -> None:
        """Create the optimizer state, and mark the 4-D kernels outside float32 layers for Muon."""
        super().build(variables)
        self._is_kernel = [
            len(weight.shape) == 4 and FULL_PRECISION_PREFIX not in weight.path
            for weight in variables
        ]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        """Update a kernel by orthogonalized Nesterov momentum, and others by the base optimizer."""
        if not self._is_kernel[get_variable_index(self, variable)]:
            super().update_step(gradient, variable, learning_rate)
            return
        momentum = _MOMENTUM * get_momentum(self, variable) + gradient
        self.assign(get_momentum(self, variable), momentum)
        nesterov_update = ops.reshape(gradient + _MOMENTUM * momentum, (-1, variable.shape[-1]))
        step_size = learning_rate * _ADAM_UPDATE_RMS * max(nesterov_update.shape) ** 0.5
        self.assign_sub(
            variable,
            step_size * ops.reshape(self._orthogonalize_matrix(nesterov_update), variable.shape),
        )

    def _orthogonalize_matrix(self, matrix: Any) -> Any:
        """Return `matrix` with its singular values moved close to 1 by Newton-Schulz iteration."""
        if matrix.shape[0] < matrix.shape[1]:
            return ops.transpose(self._orthogonalize_matrix(ops.transpose(matrix)))
        x = ops.cast(
            matrix / (ops.sqrt(ops.sum(matrix * matrix)) + 1e-12), self._orthogonalization_dtype
        )
        a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
        identity = ops.eye(matrix.shape[1], dtype=self._orthogonalization_dtype)
        for _ in range(_NEWTON_SCHULZ_STEPS):
            gram = ops.matmul(ops.transpose(x), x)
            x = ops.matmul(x, a * identity + b * gram + c * ops.matmul(gram, gram))
        return ops.cast(x, "float32")
