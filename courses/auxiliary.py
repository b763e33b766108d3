"""What every auxiliary loss is: a further head on the states that the discriminator computes for the courses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor, nn

from multicourse.courses.course import Course
from multicourse.courses.schedules import DrawsByName
from multicourse.courses.sequences import Sequences
from multicourse.courses.views import ViewGroup


@dataclass(frozen=True)
class Targets:
    """What a loss prepares with the batch, on the CPU. Any tensors in a subclass move to the device with the batch."""

    count: int  # the micro-batch's part of the loss's denominator


class EncoderPass(NamedTuple):
    """The discriminator's first pass, over the groups of a batch one after another."""

    encoder: Any
    text: Sequences
    states: Tensor  # [rows, length, width]
    compile: bool
    teacher: Callable[[Sequences], tuple[Tensor, Tensor]]  # its middle and its last states, in a run that has one


LossTargets = TypeVar("LossTargets", bound=Targets)


class AuxiliaryLoss(ABC, Generic[LossTargets]):
    """Its head is not exported."""

    name: ClassVar[str]
    head_name: ClassVar[str]  # in checkpoints and blueprints
    needs: ClassVar[str]  # the built-in courses that `applies_to` accepts, for a message
    weight: ClassVar[float] = 1.0  # unless --loss-weights names it
    students_weight: ClassVar[float | None] = None  # beside `distil`. With one, it applies wherever that does
    detection_heads: ClassVar[int] = 0  # that it runs at every token, for estimates of cost

    @abstractmethod
    def applies_to(self, course: type[Course] | Course) -> bool:
        """A run has this loss only if it applies to one of its courses."""

    @abstractmethod
    def new_head(self, encoder: Any) -> nn.Module: ...

    @abstractmethod
    def targets(self, groups: Sequence[ViewGroup], draws: DrawsByName, static_shapes: bool) -> LossTargets:
        """`groups` are those that the encoder reads."""

    @abstractmethod
    def loss(self, head: nn.Module, encoded: EncoderPass, targets: LossTargets) -> Tensor:
        """A sum, which the engine divides by the targets' count."""

    def start_encoder(self, encoder: Any) -> None:
        """May change the random weights of a new encoder."""
        return

    def start_at_priors(self, head: Any, token_counts: np.ndarray) -> None:
        """May start its head from how common each token is."""
        return

    def vocabulary_share(self, course: type[Course], rate: float, is_blended: bool) -> float:
        """For estimates of cost: the share of a course's positions at which it computes logits over the vocabulary."""
        return 0
