"""What a soup needs of a scorer: how good a model folder is, and a gradient to fit the weights by."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from torch import Tensor, nn

from multicourse.train.hardware import choose_precision, local_device

Split = Literal["choosing", "reporting"]
Gradients = dict[str, dict[str, Tensor]]  # for "model", "detection_heads" and "task_heads", by parameter name


class Scorer(ABC):
    """Holds fixed data in two splits. One chooses the weights, and the other tells how well that went."""

    measure: str  # what a score is, in a few words
    lower_is_better: bool
    sizes: dict[Split, int]  # the examples in each split. The reporting one may be missing
    left_out = 0  # examples that a member was trained on

    def __init__(self, precision: str) -> None:
        self.device = local_device()
        self.precision = choose_precision(precision, self.device)

    @abstractmethod
    def scores(self, model: Path, splits: list[Split]) -> dict[Split, float]: ...

    @abstractmethod
    def gradient(self, model: Path) -> tuple[float, Gradients]:
        """A loss on the choosing split, and its gradient."""


def gradients_of(parameters: Iterable[tuple[str, nn.Parameter]], prefix: str = "") -> dict[str, Tensor]:
    return {prefix + name: parameter.grad.cpu() for name, parameter in parameters if parameter.grad is not None}
