"""Plain masked language modelling, as in BERT: the baseline that the courses must beat."""

import torch

from multicourse.courses.course import Corruption, Draws
from multicourse.courses.rtd import ReplacedTokenDetection
from multicourse.courses.sequences import Sequences

MASKED, RANDOM = 0.8, 0.1  # of the chosen positions; the rest stay as they are


class MaskedLanguageModelling(ReplacedTokenDetection):
    """Nothing is detected. The encoder is itself the generator."""

    name = "mlm"
    detects = False

    def corrupt(self, clean: Sequences, draws: Draws) -> Corruption:
        chosen, treatment = super().corrupt(clean, draws).chosen, draws.uniform("treatment")
        ordinary = (~self.vocabulary.is_special).nonzero().flatten()
        any_token = ordinary[(draws.uniform("token").double() * len(ordinary)).long()]
        shown = torch.where(treatment < MASKED, self.vocabulary.mask_id, any_token)
        return Corruption(
            clean.with_ids(torch.where(chosen & (treatment < MASKED + RANDOM), shown, clean.ids)), chosen, clean.ids
        )
