"""What a stage hands to a soup, which needs to know how good a model folder is."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Literal

from torch import Tensor, nn

Split = Literal["choosing", "reporting"]
Gradients = dict[str, dict[str, Tensor]]  # under "model" and "heads", by parameter name


class Scorer(ABC):
    """Holds fixed data in two splits. One chooses the recipe, and the other tells how well that went."""

    measure: str  # what a score is, in a few words
    lower_is_better: bool = False
    sizes: dict[Split, int]  # the examples in each split. The reporting one may be missing

    @abstractmethod
    def scores(self, model: Path, splits: list[Split]) -> dict[Split, float]: ...

    @abstractmethod
    def gradient(self, model: Path) -> tuple[float, Gradients]:
        """A loss on the choosing split, and its gradient."""


def gradients_of(module: nn.Module, leave_out: set[str] | None = None) -> dict[str, Tensor]:
    parameters = ((name, weight) for name, weight in module.named_parameters() if name not in (leave_out or ()))
    return {name: weight.grad.cpu() for name, weight in parameters if weight.grad is not None}
