"""A tag for each word, read at the word's first token. A long text is read in windows, so no word goes untagged."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from multicourse.finetune.kinds.base import IGNORED, Kind
from multicourse.finetune.kinds.features import Feature, windows
from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.metrics import entities, has_entities


class Words(NamedTuple):
    first: int  # the number, in its text, of the window's first word
    tokens: np.ndarray  # where each word is read, among the feature's ids
    margins: np.ndarray  # how far that is from the window's nearer edge


class Tagging(Kind):
    head = "TokenClassification"

    def features(self, examples: Sequence[Example]) -> list[Feature]:
        numbers = {label: number for number, label in enumerate(self.labels)}
        features = []
        for number, text in enumerate(self.encoder.tokens(example.texts[0] for example in examples)):
            example = examples[number]
            # A word that the tokenizer erases is read at the token after it, and is not trained on.
            starts, ends = np.array(example.words, int).reshape(-1, 2).T
            firsts = np.searchsorted(text.offsets[:, 1], starts, side="right").clip(max=max(len(text.ids) - 1, 0))
            tags = np.array([numbers.get(tag, IGNORED) for tag in example.target or [None] * len(starts)], int)
            spans = text.offsets[firsts] if len(text.ids) else np.zeros((len(starts), 2))
            tags[(spans[:, 0] >= ends) | (spans[:, 1] <= starts)] = IGNORED
            for window in windows(len(text.ids), self.encoder.room(1), self.usage.overlap):
                first, end = np.searchsorted(firsts, [window.start, max(window.stop, 1)])
                feature = self.encoder.framed(number, text.ids[window.start : window.stop], target=tags[first:end])
                inside = firsts[first:end] - window.start
                feature.places = Words(first, feature.start + inside, np.minimum(inside, len(window) - 1 - inside))
                features.append(feature)
        return features

    def loss(self, logits: Tensor, features: Sequence[Feature]) -> Tensor:
        targets = np.full(logits.shape[:2], IGNORED)
        for row, feature in zip(targets, features, strict=True):
            known = feature.target != IGNORED
            row[feature.places.tokens[known]] = feature.target[known]
        wanted = torch.from_numpy(targets).to(logits.device)
        return functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="sum")

    def count(self, features: Sequence[Feature]) -> int:
        return sum(int((feature.target != IGNORED).sum()) for feature in features)

    def outputs(self, logits: Tensor, features: Sequence[Feature]) -> list[Any]:
        best = logits.argmax(-1).cpu().numpy()
        return [row[feature.places.tokens] for row, feature in zip(best, features, strict=True)]

    def predictions(
        self, examples: Sequence[Example], features: Sequence[Feature], outputs: Sequence[Any]
    ) -> list[Prediction]:
        """Where windows overlap, the one that has the word nearer its middle decides."""
        tags = [np.zeros(len(example.words), int) for example in examples]
        margins = [np.full(len(example.words), -np.inf) for example in examples]
        for feature, output in zip(features, outputs, strict=True):
            words = slice(feature.places.first, feature.places.first + len(output))
            better = feature.places.margins > margins[feature.example][words]
            tags[feature.example][words][better] = output[better]
            margins[feature.example][words][better] = feature.places.margins[better]
        finds_entities = has_entities(self.labels)
        return [
            _prediction(example, [self.labels[number] for number in own], finds_entities)
            for example, own in zip(examples, tags, strict=True)
        ]


def _prediction(example: Example, tags: list[str], finds_entities: bool) -> Prediction:
    text, words = example.texts[0], example.words
    details: dict[str, Any] = {"words": [text[start:end] for start, end in words]}
    if finds_entities:
        spans = [(name, words[first][0], words[end - 1][1]) for name, first, end in entities(tags)]
        details["entities"] = [
            {"type": name, "text": text[start:end], "start": start, "end": end} for name, start, end in spans
        ]
    return Prediction(tags, details)
