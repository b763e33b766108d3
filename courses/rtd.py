"""Replaced token detection, as in ELECTRA."""

import torch
from torch import Tensor

from multicourse.courses.course import Corruption, Course, Draws, Queue
from multicourse.courses.sequences import Sequences

MASKED_SHARE = 0.85  # of the chosen positions; the rest stay as they are
LONGEST_WORD = 8  # tokens. Text without spaces would otherwise be one word.


class ReplacedTokenDetection(Course):
    """`A B C D E F G` becomes `A B m D m F G`."""

    name = "rtd"
    generator_loss = "mlm"
    finding = "replaced"
    rate_setting = "mask_rate"

    def corrupt(self, clean: Sequences, draws: Draws) -> Corruption:
        eligible = self.ordinary(clean)
        first, size = self._units(clean, eligible)
        queue = Queue.by_score(eligible, clean.documents, draws.uniform("choose").gather(1, first))
        # A word is taken if at least half of it fits the quota, which keeps the rate on average.
        chosen = eligible & (queue.place.gather(1, first) + size / 2 <= queue.quota(self.settings.mask_rate, 1))
        masked = chosen & (draws.uniform("mask").gather(1, first) < MASKED_SHARE)
        return Corruption(clean.with_ids(clean.ids.masked_fill(masked, self.vocabulary.mask_id)), chosen, clean.ids)

    def _units(self, clean: Sequences, eligible: Tensor) -> tuple[Tensor, Tensor]:
        """The first position and the size of what each token is masked with: its word, or itself alone."""
        positions = torch.arange(clean.ids.shape[1]).expand_as(clean.ids)
        if not self.settings.whole_words:
            return positions, torch.ones_like(positions)
        starts = self.vocabulary.starts_word[clean.ids] | ~eligible | ~eligible.roll(1, dims=1)
        first = (positions * starts).cummax(dim=1).values
        first = positions - (positions - first) % LONGEST_WORD
        return first, torch.zeros_like(first).scatter_add_(1, first, torch.ones_like(first)).gather(1, first)
