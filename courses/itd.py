"""Inserted token detection."""

import torch
from torch import Tensor

from multicourse.courses.course import NO_TOKEN, Corruption, Course, Draws, Queue
from multicourse.courses.sequences import Sequences
from multicourse.models.packed import positions_in_document


class InsertedTokenDetection(Course):
    """`A B C D E F G` becomes `A B C m D m E F G`. A row keeps its length, so a full one gives up its last tokens."""

    name = "itd"
    finding = "inserted"
    rate_setting = "insert_rate"

    def corrupt(self, clean: Sequences, draws: Draws) -> Corruption:
        length = clean.ids.shape[1]
        wanted = self.ordinary(clean).sum(1, keepdim=True) * self.settings.insert_rate
        share_kept = (length / (clean.real.sum(1, keepdim=True) + wanted)).clamp(max=1)
        count = (wanted * share_kept).round().long().clamp(min=1) * (wanted > 0)  # [rows, 1]
        kept = self._shortened(clean, length - count)

        # A mask may go before any token but a document's opening one.
        gaps = kept.real & (positions_in_document(kept.documents) > 0)
        widened = gaps & (Queue.by_score(gaps, gaps.long(), draws.uniform("choose")).place < count)

        # A widened token takes two places, the first of which is the insertion.
        places = torch.arange(length).repeat(len(clean), 1)
        new_places = places + widened.cumsum(1)
        source = torch.searchsorted(new_places, places)
        inserted = new_places.gather(1, source) != places
        ids = kept.ids.gather(1, source)
        text = Sequences(ids.masked_fill(inserted, self.vocabulary.mask_id), kept.documents.gather(1, source))
        return Corruption(text, inserted, ids.masked_fill(inserted, NO_TOKEN))

    def _shortened(self, clean: Sequences, limit: Tensor) -> Sequences:
        """Cut each row to `limit` [rows, 1] and close its last document, dropping one that has no text left."""
        places = torch.arange(clean.ids.shape[1])
        overfull = clean.real.sum(1, keepdim=True) > limit
        last_piece = positions_in_document(clean.documents).gather(1, limit - 1) + 1
        end = torch.where(overfull & (last_piece <= 2), limit - last_piece, limit)
        ids = clean.ids.masked_fill(overfull & (places == end - 1), self.vocabulary.sep_id)
        return Sequences(ids.masked_fill(places >= end, self.vocabulary.pad_id), clean.documents * (places < end))
