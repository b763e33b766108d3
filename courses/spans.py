"""A student's course: the text is cut into spans of mixed lengths, and all that is learned comes from the teacher.

A corpus is mostly long documents, and a task mostly short texts, whose mean states depend more on each word.
"""

import torch

from multicourse.courses.course import Corruption, Course, Draws
from multicourse.courses.sequences import Sequences
from multicourse.models.packed import positions_in_document

LENGTHS = (8, 16, 32)  # with the special tokens. A row takes one of these, or as often stays whole


class Spans(Course):
    """`[CLS] A B C D E F [SEP]` becomes `[CLS] A B [SEP]` and `[CLS] E F [SEP]`. Nothing is generated or detected."""

    name = "spans"
    detects = False

    def corrupt(self, clean: Sequences, draws: Draws) -> Corruption:
        lengths = torch.tensor([*LENGTHS, clean.ids.shape[1]])
        length = lengths[(draws.uniform("length")[:, :1] * len(lengths)).long()]
        places, ordinary = positions_in_document(clean.documents), self.ordinary(clean)
        opens = (places % length == 0) & ordinary & ordinary.roll(-1, dims=1)  # so no span is empty
        ids = clean.ids.masked_fill(opens, self.vocabulary.cls_id)
        ids = ids.masked_fill(opens.roll(-1, dims=1), self.vocabulary.sep_id)
        text = Sequences(ids, (clean.documents + opens.cumsum(1)) * clean.real)
        return Corruption(text, torch.zeros_like(opens), ids)
