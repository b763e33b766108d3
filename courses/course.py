"""What every course is: a way to corrupt clean text, and the names of its losses."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from multicourse.courses.choosing import Draws
from multicourse.courses.sequences import Sequences, Vocabulary
from multicourse.courses.settings import CourseSettings

NO_TOKEN = -1  # the "original" of an inserted position. No sample equals it.


@dataclass(frozen=True)
class Corruption:
    text: Sequences  # what the generator reads
    chosen: Tensor  # [rows, length] bool: where the generator writes
    original: Tensor  # [rows, length]: the token that belongs at each position, or NO_TOKEN


class Course(ABC):
    """The generator reads the corrupted text and writes at the chosen positions. The discriminator judges that."""

    name: ClassVar[str]  # also names the discriminator's loss and head
    generator_loss: ClassVar[str | None] = None  # a course that has one can also be self-corrected, as re-<name>
    finding: ClassVar[str] = "tampered"  # what `multicourse detect` calls a flagged token
    detects: ClassVar[bool] = True  # false only for the baseline

    def __init__(self, settings: CourseSettings, vocabulary: Vocabulary) -> None:
        self.settings = settings
        self.vocabulary = vocabulary

    @abstractmethod
    def corrupt(self, clean: Sequences, draws: Draws) -> Corruption:
        """Keep the shape of `clean`, treat each row on its own, and take all chance from `draws`."""

    def tampered(self, corruption: Corruption, filled: Tensor) -> Tensor:
        """The discriminator's labels. A sample that equals the original counts as original."""
        return filled != corruption.original

    def regeneration_input(self, corruption: Corruption, caught: Tensor) -> Tensor:
        """The generator's second try: the clean text, masked only where the discriminator caught it."""
        return torch.where(caught, self.vocabulary.mask_id, corruption.original)

    def ordinary(self, text: Sequences) -> Tensor:
        """[rows, length] bool: neither padding nor a special token."""
        return text.real & ~self.vocabulary.is_special[text.ids]
