"""Swapped token detection."""

import torch
from torch import Tensor

from multicourse.courses.course import Corruption, Course, Draws, Queue
from multicourse.courses.sequences import Sequences


class SwappedTokenDetection(Course):
    """`A B C D E F G` becomes `A F C B E D G`."""

    name = "std"
    generator_loss = "slm"
    finding = "swapped"
    rate_setting = "swap_rate"

    def corrupt(self, clean: Sequences, draws: Draws) -> Corruption:
        eligible = self.ordinary(clean)
        queue = Queue.by_score(eligible, clean.documents, draws.uniform("choose"))
        quota = queue.quota(self.settings.swap_rate, at_least=2)
        chosen = eligible & (queue.place < quota)
        # Each takes the token of the next in a random line: one cycle per document, in which every token moves.
        next_in_line = chosen * (queue.front + (queue.place + 1) % quota.clamp(min=1))
        swapped = clean.ids.gather(1, queue.order.gather(1, next_in_line))
        return Corruption(clean.with_ids(torch.where(chosen, swapped, clean.ids)), chosen, clean.ids)

    def tampered(self, corruption: Corruption, filled: Tensor) -> Tensor:
        return corruption.chosen if self.settings.swap_label == "moved" else super().tampered(corruption, filled)

    def regeneration_input(self, corruption: Corruption, caught: Tensor) -> Tensor:
        if self.settings.mask_swaps_again:
            return super().regeneration_input(corruption, caught)
        return torch.where(caught, corruption.text.ids, corruption.original)
