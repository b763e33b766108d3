"""Answers as spans of the context, which is read in overlapping windows. The opening token stands for no answer."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from multicourse.finetune.kinds.base import Kind
from multicourse.finetune.kinds.features import Feature, Tokens, windows
from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.findings import Findings

LONGEST_QUESTION = 64  # tokens
NO_SPAN = -1e9  # the score of a window without text


class Span(NamedTuple):
    """A window's best span, and its score for giving none."""

    first: int  # tokens of the window's text
    last: int
    score: float
    none_score: float
    normaliser: float  # turns either score into a log probability


class Answering(Kind):
    head = "QuestionAnswering"

    def features(self, examples: Sequence[Example]) -> list[Feature]:
        passages = list(dict.fromkeys(example.texts[1] for example in examples))
        contexts = dict(zip(passages, self.encoder.tokens(passages), strict=True))
        room, features = self.encoder.room(2), []
        for number, whole in enumerate(self.encoder.ids(example.texts[0] for example in examples)):
            question, context = whole[: min(LONGEST_QUESTION, room // 2)], contexts[examples[number].texts[1]]
            answer = _answer_tokens(examples[number], context)
            for window in windows(len(context.ids), room - len(question), self.usage.overlap):
                feature = self.encoder.framed(number, question, context.ids[window.start : window.stop], target=(0, 0))
                if answer and answer[0] in window and answer[1] in window:
                    feature.target = tuple(feature.start + token - window.start for token in answer)
                feature.places, feature.is_cut = context.offsets[window.start : window.stop], len(whole) > len(question)
                features.append(feature)
        return features

    def check(self, examples: Sequence[Example], features: Sequence[Feature], findings: Findings) -> None:
        longest = self.usage.max_answer_tokens
        fitting = {own.example for own in features if own.target[0] and own.target[1] - own.target[0] < longest}
        long = [example for number, example in enumerate(examples) if example.target and number not in fitting]
        fault = f"with an answer of over --max-answer-tokens {longest}, or that no window of --seq-len holds whole"
        findings.about("long_answers", long, fault)

    def logits(self, output: Any) -> Tensor:
        return torch.stack([output.start_logits, output.end_logits], dim=-1)

    def loss(self, logits: Tensor, features: Sequence[Feature]) -> Tensor:
        """Padding is left out of the softmax, or the loss would depend on the rest of the batch."""
        lengths = torch.tensor([len(feature.ids) for feature in features], device=logits.device)
        padding = torch.arange(logits.shape[1], device=logits.device) >= lengths[:, None]
        targets = torch.tensor([feature.target for feature in features], dtype=torch.long, device=logits.device)
        masked = logits.masked_fill(padding[..., None], -math.inf)
        return functional.cross_entropy(masked, targets.view(-1, 2), reduction="sum") / 2

    def outputs(self, logits: Tensor, features: Sequence[Feature]) -> list[Any]:
        spans = []
        for row, feature in zip(logits.cpu().numpy(), features, strict=True):
            text = row[feature.start : feature.start + len(feature.places)]
            normaliser = float(np.logaddexp.reduce(np.concatenate([row[:1], text])).sum())
            # A span must not start or end on a token that covers no character.
            text = np.where((feature.places[:, 1] > feature.places[:, 0])[:, None], text, NO_SPAN)
            spans.append(Span(*best_span(text, self.usage.max_answer_tokens), float(row[0].sum()), normaliser))
        return spans

    def predictions(
        self, examples: Sequence[Example], features: Sequence[Feature], outputs: Sequence[Any]
    ) -> list[Prediction]:
        by_example = groupby(zip(features, outputs, strict=True), lambda pair: pair[0].example)
        return [self._prediction(examples[number].texts[1], list(own)) for number, own in by_example]

    def _prediction(self, context: str, read: list[tuple[Feature, Span]]) -> Prediction:
        """A question has no answer only if no window has one, so the lowest of their scores for that counts."""
        feature, best = max(read, key=lambda pair: pair[1].score)
        none = min((span for _, span in read), key=lambda span: span.none_score)
        start, end = (feature.places[best.first, 0], feature.places[best.last, 1]) if len(feature.places) else (0, 0)
        text = context[start:end].strip()  # some tokenizers count the space before a word
        start = context.index(text, start)
        margin = none.none_score - best.score
        abstains = not text or (self.usage.threshold is not None and margin > self.usage.threshold)
        details = {
            "confidence": math.exp(none.none_score - none.normaliser if abstains else best.score - best.normaliser),
            "start": None if abstains else start,
            "end": None if abstains else start + len(text),
            "no_answer_score": margin,
            "best_answer": text,
        }
        return Prediction("" if abstains else text, details)


def best_span(logits: np.ndarray, longest: int) -> tuple[int, int, float]:
    """The first token, the last and their score, from start and end logits [tokens, 2]."""
    if not len(logits):
        return 0, 0, NO_SPAN
    longest = min(longest, len(logits))
    ends = np.pad(logits[:, 1], (0, longest - 1), constant_values=-np.inf)
    scores = logits[:, :1] + np.lib.stride_tricks.sliding_window_view(ends, longest)  # [first, further tokens]
    first, further = divmod(int(scores.argmax()), longest)
    return first, first + further, float(scores[first, further])


def _answer_tokens(example: Example, context: Tokens) -> tuple[int, int] | None:
    """The first and last token of the first answer that has a place in the context."""
    span = next((answer.span for answer in example.target or () if answer.span), None)
    if span is None:
        return None
    first = int(np.searchsorted(context.offsets[:, 1], span[0], side="right"))
    last = int(np.searchsorted(context.offsets[:, 0], span[1], side="left")) - 1
    return (first, last) if first <= last else None
