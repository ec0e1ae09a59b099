"""The error of going back."""


class IrreversibleError(RuntimeError):
    """A step cannot be undone accurately. Nothing was changed."""


class WrongGradientError(IrreversibleError):
    """The gradient given for a step is not the one that it took."""

    def __init__(self, advice: str = "") -> None:
        super().__init__(
            "The gradient is not the one that this step took. Give the same batches, sample "
            f"weights and loss as in training, and in the same order.{advice}"
        )
