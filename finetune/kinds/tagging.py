"""A tag for each word, read at the word's first token. A long text is read in windows, so no word goes untagged."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from multicourse.errors import InputError
from multicourse.finetune.kinds.base import IGNORED, Kind
from multicourse.finetune.kinds.features import Feature, windows
from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.kind import KindSpec, LabelColumn, Scores, Spans, TargetParser, same_label_error
from multicourse.finetune.task.labels import labels_of
from multicourse.finetune.task.task import Task
from multicourse.io.cells import CellError, as_label, as_list, as_text, is_missing

if TYPE_CHECKING:
    from torch import Tensor

# Begin, inside or middle, end or last, and single, unit or whole: IOB, IOBES, BILOU, BMES and BMEWO.
ENTITY_TAG = re.compile(r"([BIMELSUW])[-_](.+)")
BARE_TAGS = {"B", "I", "M", "E", "S", "O"}  # of a set with one type of entity
CHUNK = re.compile(r"[\u3400-\u9fff]|[\u3040-\u309f]+|[\u30a1-\u30fa\u30fc]+|[^\s\u3040-\u30fa\u30fc\u3400-\u9fff]+")
POSSESSIVE = re.compile(r"(?<=\w)['\u2019][sS](?!\w)")
WITHIN_WORDS, WITHIN_NUMBERS = ".'\u2019&@_", ",:/"
BETWEEN_NAMES = set(",;:/\u2013\u2014\u3001\uff0c")  # a model may tag these, but no entity starts or ends with one


class TaggingSpec(KindSpec):
    head = "TokenClassification"
    metrics = ("f1", "precision", "recall", "accuracy")
    priority = 20
    options = ("overlap", "label_map", "similar_labels")
    text_count = 1
    has_labels = has_word_labels = True

    def recognises(self, column: LabelColumn) -> bool:
        if len(column.text_names) != 1:
            return False
        if any(map(_spans, column.cells)):
            return True
        rows = [
            (texts[0], cell) for texts, cell in zip(column.texts, column.cells, strict=True) if not is_missing(cell)
        ]
        # One word with a list of one label is as likely a class.
        has_sentences = any(isinstance(text, list) or len(str(text).split()) > 1 or as_list(text) for text, _ in rows)
        return has_sentences and all(_are_tags(*row) for row in rows[:50])

    def inputs(self, cells: Sequence[Any], label: Any, task: Task | None) -> tuple[tuple[str, ...], Spans]:
        if (listed := as_list(cells[0])) is not None:
            words = list(map(as_text, listed))
            starts = accumulate((len(word) + 1 for word in words), initial=0)
            return (" ".join(words),), tuple((at, at + len(word)) for at, word in zip(starts, words, strict=False))
        text = as_text(cells[0])
        if _spans(label) is not None:  # a span may end at any hyphen
            return (text,), raw_words(text, split_hyphens=True)
        if is_missing(label):
            return (text,), raw_words(text, split_hyphens=bool(task and task.split_hyphens))
        return (text,), tuple(match.span() for match in re.finditer(r"\S+", text))

    def target_parser(self, column: LabelColumn) -> TargetParser:
        # Among spans an empty list means no entity. Among tags it is a fault.
        if all(_spans(cell) is not None for cell in column.filled) or any(map(_spans, column.cells)):
            return partial(_parse_spans, column)
        return _parse_tags

    def require_signal(self, train: Sequence[Example]) -> None:
        if len(tags := set(labels_of(train))) < 2:
            raise same_label_error(train, next(iter(tags), "O"))

    def completed(self, task: Task, train: Sequence[Example], dev: Sequence[Sequence[Example]]) -> Task:
        words = [example.texts[0][start:end] for example in train for start, end in example.words]
        if words.count("-") > 10 * sum(bool(re.search(r"\w-\w", word)) for word in words):
            task = task.replace(split_hyphens=True)
        if not has_entities(task.labels):
            is_asked = task.metrics and task.metrics[0] != "accuracy"
            return task if is_asked else task.replace(metrics=["accuracy"])
        for examples in dev:
            if task.scored_by[0] != "accuracy" and set(labels_of(examples)) <= {"O"}:
                raise InputError(
                    f"The dev rows of {examples[0].source} have no entity, so they have no {task.scored_by[0]}. "
                    "Give a --dev file that has some, or pass --metric accuracy."
                )
        return task

    def scores(self, task: Task, examples: Sequence[Example], predictions: Sequence[Prediction]) -> Scores:
        truth, guesses = [example.target for example in examples], [prediction.value for prediction in predictions]
        hits = [one == other for pair in zip(truth, guesses, strict=True) for one, other in zip(*pair, strict=True)]
        accuracy, tags = sum(hits) / max(len(hits), 1), set(labels_of(examples))
        if not task.metrics and (tags <= {"O"} or not has_entities([*tags, *task.labels])):
            return {"accuracy": accuracy}
        wanted, given = (
            {(row, *entity) for row, tags in enumerate(rows) for entity in entities(tags)} for rows in (truth, guesses)
        )
        right = len(wanted & given)
        every = {
            "f1": 2 * right / max(len(wanted) + len(given), 1),
            "precision": right / max(len(given), 1),
            "recall": right / max(len(wanted), 1),
            "accuracy": accuracy,
        }
        return {name: every[name] for name in task.scored_by}

    def output_columns(self, labels: Sequence[str]) -> dict[str, type]:
        return dict.fromkeys(
            ["words", "prediction", "entities"] if has_entities(labels) else ["words", "prediction"], list
        )


def is_entity_tag(tag: str) -> bool:
    return tag == "O" or bool(ENTITY_TAG.fullmatch(tag))


def has_entities(tags: Iterable[str]) -> bool:
    distinct = set(tags)
    return any(map(ENTITY_TAG.fullmatch, distinct)) or ("B" in distinct and distinct <= BARE_TAGS)


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Type, first word and end. As in CoNLL's scorer, an I- tag that continues nothing opens an entity."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for position, tag in enumerate(tags):
        match = ENTITY_TAG.fullmatch(tag)
        prefix, name = match.groups() if match else (tag, "entity") if tag in BARE_TAGS else ("I", tag)
        if is_open and prefix in "IMEL" and found[-1][0] == name:
            found[-1] = (name, found[-1][1], position + 1)
        elif prefix != "O":
            found.append((name, position, position + 1))
        is_open = prefix in "BIM"
    return found


def raw_words(text: str, *, split_hyphens: bool) -> Spans:
    """Words as tagged corpora have them: punctuation, a possessive and each Chinese character stand alone."""
    within = WITHIN_WORDS if split_hyphens else WITHIN_WORDS + "-"
    spans: list[tuple[int, int]] = []
    for chunk in CHUNK.finditer(text):
        word = chunk[0]
        edges = {0, len(word), *(match.start() for match in POSSESSIVE.finditer(word))}
        for at, character in enumerate(word):
            if unicodedata.category(character).startswith(("P", "Sc")):
                around = word[at - 1 : at] + word[at + 1 : at + 2]
                joins = (character in within and around.isalnum()) or (character in WITHIN_NUMBERS and around.isdigit())
                if not (joins and len(around) == 2):
                    edges |= {at, at + 1}
        spans += pairwise(sorted(chunk.start() + edge for edge in edges))
    return tuple(spans)


def _are_tags(text: Any, label: Any) -> bool:
    words, tags = as_list(text), as_list(label)
    if words is not None:
        return True
    if tags is not None:
        return len(tags) == len(str(text).split())
    tags = str(label).split()
    return len(tags) == len(str(text).split()) and all(map(is_entity_tag, tags))


def _spans(cell: Any) -> list[tuple[int, int, Any]] | None:
    """Start, end and type, if the cell lists stretches of characters as doccano, Prodigy or Label Studio do."""
    if (listed := as_list(cell)) is None:
        return None
    spans = []
    for item in listed:
        match item:
            case (
                [int(start), int(end), name]
                | {"start": int(start), "end": int(end), "label": name}
                | {"start": int(start), "end": int(end), "labels": [name]}
                | {"start_offset": int(start), "end_offset": int(end), "label": name}
            ):
                spans.append((start, end, name))
            case _:
                return None
    return spans


def _parse_tags(cell: Any, example: Example, _: Mapping[str, Any]) -> tuple[str, ...] | None:
    if is_missing(cell):
        return None
    listed = as_list(cell)
    tags = [as_label(tag) for tag in (as_text(cell).split() if listed is None else listed)]
    if len(tags) != len(example.words) or None in tags:
        raise CellError(f"has {len(example.words)} words and {sum(tag is not None for tag in tags)} tags")
    return tuple(map(str, tags))


def _parse_spans(column: LabelColumn, cell: Any, example: Example, _: Mapping[str, Any]) -> tuple[str, ...] | None:
    """A span takes each word that it touches."""
    if is_missing(cell):
        return None
    if (spans := _spans(cell)) is None:
        raise CellError(f"has {repr(cell)[:40]}, where other rows have a list of spans")
    tags, is_widened = ["O"] * len(example.words), False
    starts, ends = np.array(example.words, int).reshape(-1, 2).T
    for start, end, name in dict.fromkeys((start, end, as_label(name)) for start, end, name in spans):
        first, stop = int(np.searchsorted(ends, start, side="right")), int(np.searchsorted(starts, end))
        if not (name and first < stop and 0 <= start < end <= len(example.texts[0])):
            raise CellError(f"has a span from {start} to {end} that has no label, or is not in its text")
        if set(tags[first:stop]) != {"O"}:
            raise CellError(f"has spans that overlap at character {start}, and a word takes one tag")
        tags[first:stop] = [f"{'B' if at == first else 'I'}-{name}" for at in range(first, stop)]
        is_widened |= starts[first] < start or end < ends[stop - 1]
    if is_widened:
        fault = "with a span that starts or ends inside a word, widened to whole words"
        column.remarks.setdefault(("widened_spans", fault), []).append(example)
    return tuple(tags)


class Words(NamedTuple):
    first: int  # the number, in its text, of the window's first word
    tokens: np.ndarray  # where each word is read, among the feature's ids
    margins: np.ndarray  # how far that is from the window's nearer edge


class Tagging(Kind):
    head = "TokenClassification"

    def features(self, examples: Sequence[Example]) -> list[Feature]:
        numbers = {label: number for number, label in enumerate(self.labels)}
        features = []
        for number, text in enumerate(self.featurizer.tokens(example.texts[0] for example in examples)):
            example = examples[number]
            # A word that the tokenizer erases is read at the token after it, and is not trained on.
            starts, ends = np.array(example.words, int).reshape(-1, 2).T
            firsts = np.searchsorted(text.offsets[:, 1], starts, side="right").clip(max=max(len(text.ids) - 1, 0))
            tags = np.array([numbers.get(tag, IGNORED) for tag in example.target or [None] * len(starts)], int)
            spans = text.offsets[firsts] if len(text.ids) else np.zeros((len(starts), 2))
            tags[(spans[:, 0] >= ends) | (spans[:, 1] <= starts)] = IGNORED
            for window in windows(len(text.ids), self.featurizer.room(1), self.inference_config.overlap):
                first, end = np.searchsorted(firsts, [window.start, max(window.stop, 1)])
                feature = self.featurizer.framed(number, text.ids[window.start : window.stop], target=tags[first:end])
                inside = firsts[first:end] - window.start
                feature.places = Words(first, feature.start + inside, np.minimum(inside, len(window) - 1 - inside))
                features.append(feature)
        return features

    def loss(self, logits: Tensor, features: Sequence[Feature]) -> Tensor:
        import torch

        targets = np.full(logits.shape[:2], IGNORED)
        for row, feature in zip(targets, features, strict=True):
            known = feature.target != IGNORED
            row[feature.places.tokens[known]] = feature.target[known]
        wanted = torch.from_numpy(targets).to(logits.device)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="sum")

    def count(self, features: Sequence[Feature]) -> int:
        return sum(int((feature.target != IGNORED).sum()) for feature in features)

    def outputs(self, logits: np.ndarray, features: Sequence[Feature]) -> list[Any]:
        return [row[feature.places.tokens].argmax(-1) for row, feature in zip(logits, features, strict=True)]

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
            _prediction(example, [self.labels[number] for number in numbers], finds_entities)
            for example, numbers in zip(examples, tags, strict=True)
        ]


def _prediction(example: Example, tags: list[str], finds_entities: bool) -> Prediction:
    text, spans = example.texts[0], example.words
    words = [text[start:end] for start, end in spans]
    if not finds_entities:
        return Prediction(tags, {"words": words})
    found = []
    for name, first, stop in entities(tags):
        if inside := [spans[at] for at in range(first, stop) if words[at] not in BETWEEN_NAMES]:
            start, end = inside[0][0], inside[-1][1]
            found.append({"type": name, "text": text[start:end], "start": start, "end": end})
    return Prediction(tags, {"words": words, "entities": found})


SPEC, KIND = TaggingSpec(), Tagging
