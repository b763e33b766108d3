"""The correction notebook: the discriminator's first predictions, sorted by whether they were right."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Notebook:
    """All tensors are [rows, length] bool."""

    real: Tensor  # the positions that it covers
    tampered: Tensor
    flagged: Tensor

    @property
    def passed(self) -> Tensor:
        """pos1: original, and judged original."""
        return self.real & ~self.tampered & ~self.flagged

    @property
    def missed(self) -> Tensor:
        """pos2: replaced, but judged original."""
        return self.real & self.tampered & ~self.flagged

    @property
    def accused(self) -> Tensor:
        """pos3: original, but judged replaced."""
        return self.real & ~self.tampered & self.flagged

    @property
    def caught(self) -> Tensor:
        """pos4: replaced, and judged replaced. Re-generation tries these again."""
        return self.real & self.tampered & self.flagged

    @property
    def misjudged(self) -> Tensor:
        """pos2 and pos3. Re-discrimination judges these again."""
        return self.real & (self.tampered != self.flagged)

    def cells(self) -> Tensor:
        """[4]: the sizes of pos1 to pos4."""
        return torch.stack([cell.sum() for cell in (self.passed, self.missed, self.accused, self.caught)])

    def rediscrimination_input(self, filled: Tensor, original: Tensor) -> Tensor:
        """The discriminator's first input, with what it caught put right."""
        return torch.where(self.caught, original, filled)
