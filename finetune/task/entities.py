"""Entities as tags on words and as spans of characters, and how a raw text is split into words."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

from multicourse.finetune.task.examples import Example, Spans
from multicourse.finetune.task.labels import labels_of

# Begin, inside or middle, end or last, and single, unit or whole: IOB, IOBES, BILOU, BMES and BMEWO.
ENTITY_TAG = re.compile(r"([BIMELSUW])[-_](.+)")
BARE_TAGS = {"B", "I", "M", "E", "S", "O"}  # of a set with one type of entity
BARE_TYPE = "entity"
CHUNK = re.compile(r"[\u3400-\u9fff]|[\u3040-\u309f]+|[\u30a1-\u30fa\u30fc]+|[^\s\u3040-\u30fa\u30fc\u3400-\u9fff]+")
POSSESSIVE = re.compile(r"(?<=\w)['\u2019][sS](?!\w)")
WITHIN_WORDS, WITHIN_NUMBERS = ".'\u2019&@_", ",:/"
BETWEEN_NAMES = set(",;:/\u2013\u2014\u3001\uff0c")  # a model may tag these, but no entity starts or ends with one
# Thai, Lao, Burmese and Khmer, whose raw text only a tokenizer can split. Then also Japanese and Chinese.
UNSPLIT = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
UNSPLIT_PAIR, UNSPACED = (
    re.compile(f"[{UNSPLIT}]{{2}}"),
    re.compile(f"[{UNSPLIT}\u3001-\u30ff\u3400-\u9fff\uff01-\uffef]"),
)
LEAST_INSIDE_WORDS = 0.02  # with this share of entities starting or ending inside a word, every token is tagged


class Entity(NamedTuple):
    type: str
    start: int  # in characters, or in words
    end: int


def is_entity_tag(tag: str) -> bool:
    return tag == "O" or bool(ENTITY_TAG.fullmatch(tag))


def has_entities(tags: Iterable[str]) -> bool:
    distinct = set(tags)
    return any(map(ENTITY_TAG.fullmatch, distinct)) or ("B" in distinct and distinct <= BARE_TAGS)


def split_tag(tag: str) -> tuple[str, str]:
    """Its prefix and its type."""
    match = ENTITY_TAG.fullmatch(tag)
    return (match[1], match[2]) if match else (tag, BARE_TYPE) if tag in BARE_TAGS else ("I", tag)


def word_entities(tags: Sequence[str]) -> list[Entity]:
    """Counted in words. As in CoNLL's scorer, an I- tag that continues nothing opens an entity."""
    found: list[Entity] = []
    is_open = False
    for position, (prefix, name) in enumerate(map(split_tag, tags)):
        if is_open and prefix in "IMEL" and found[-1].type == name:
            found[-1] = found[-1]._replace(end=position + 1)
        elif prefix != "O":
            found.append(Entity(name, position, position + 1))
        is_open = prefix in "BIM"
    return found


def character_entities(text: str, words: Spans, tags: Sequence[str]) -> list[Entity]:
    """Counted in characters, without the spaces and the commas or dashes at their edges."""
    found = []
    for name, first, stop in word_entities(tags):
        if inside := [word for word in words[first:stop] if text[slice(*word)].strip() not in {"", *BETWEEN_NAMES}]:
            found.append(Entity(name, inside[0][0], inside[-1][1]))
    return found


class TagScheme:
    """Writes entities as tags, in the scheme that a task's labels follow."""

    def __init__(self, labels: Collection[str] = ()) -> None:
        self._spellings = {split_tag(label): label for label in labels}
        prefixes = {prefix for prefix, _ in self._spellings}
        self._inside = "M" if "M" in prefixes else "I"
        self._last = min(prefixes & set("EL"), default=self._inside)
        self._single = min(prefixes & set("SUW"), default="B")

    def entity_tags(self, name: str, words: int) -> list[str]:
        prefixes = self._single if words == 1 else "B" + self._inside * (words - 2) + self._last
        is_bare = self._spellings.get(("B", name)) == "B"
        return [self._spellings.get((prefix, name), prefix if is_bare else f"{prefix}-{name}") for prefix in prefixes]

    def may_follow(self, before: str, tag: str) -> bool:
        (last, name), (prefix, next_name) = split_tag(before), split_tag(tag)
        if prefix in "IMEL":
            return last in "BIM" and name == next_name
        return last not in "BIM" or self._last == self._inside

    def tags(self, entities: Sequence[Entity], words: Sequence[tuple[int, int]]) -> list[str]:
        """Each word is tagged for the first entity that it touches. Both count characters, and are in order."""
        ends = [entity.end for entity in entities]
        nearest = ((bisect_right(ends, start), end) for start, end in words)
        owners = (at if at < len(entities) and entities[at].start < end else None for at, end in nearest)
        tags: list[str] = []
        for owner, run in groupby(owners):
            size = len(list(run))
            tags += ["O"] * size if owner is None else self.entity_tags(entities[owner].type, size)
        return tags


def split_raw_text(text: str, *, split_hyphens: bool) -> Spans:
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


def cut_words(words: Spans, places: Iterable[int]) -> Spans:
    """The words, each cut at those of the places that lie inside it."""
    cuts = sorted(set(places))
    return tuple(
        part
        for start, end in words
        for part in pairwise([start, *cuts[bisect_right(cuts, start) : bisect_left(cuts, end)], end])
    )


def entities_of(example: Example) -> list[Entity]:
    return character_entities(example.texts[0], example.words, example.target)


def as_written(example: Example) -> Example:
    """Listed words are joined by spaces. This takes out those that the raw text would not have."""
    if example.raw_words is not None or example.texts[0].isascii():
        return example
    words = [example.texts[0][start:end] for start, end in example.words]
    is_whole = any(map(str.isspace, words)) or all(len(word) == 1 for word in words)
    if not (is_whole or UNSPACED.search(example.texts[0])):
        return example
    text, spans = "", []
    for word in words:
        text += "" if is_whole or not text or UNSPACED.search(text[-1] + word[:1]) else " "
        spans.append((len(text), len(text) + len(word)))
        text += word
    return replace(example, texts=(text,), words=tuple(spans))


def needs_token_tags(train: Sequence[Example]) -> bool:
    """Whether entities start or end inside words, as before a Korean particle or in a script without spaces."""
    written = list(map(as_written, train))
    is_spaced = all(new is old and old.raw_words is None for new, old in zip(written, train, strict=True))
    if is_spaced or not has_entities(labels_of(train)):
        return False
    inside = []
    for example in written:
        text, edges = example.texts[0], {edge for word in example.raw_words or example.words for edge in word}
        inside += [
            any(at not in edges or (0 < at < len(text) and _are_letters(text[at - 1 : at + 1])) for at in span)
            for _, *span in entities_of(example)
        ]
    return sum(inside) > LEAST_INSIDE_WORDS * len(inside)


def _are_letters(text: str) -> bool:
    return all(unicodedata.category(character)[0] in "LMN" for character in text)
