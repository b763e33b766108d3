"""Labels are matched by name, and by number only where there are no names to go by."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from multicourse.console import warn
from multicourse.errors import InputError, did_you_mean
from multicourse.finetune.task.examples import Example
from multicourse.io.cells import is_number, label_key

NO_LABEL = ("-", "-1")  # in a task that does not have them as labels
SYNONYMS = {
    "entails": "entailment",
    "non_entailment": "not_entailment",
    "contradicts": "contradiction",
    "pos": "positive",
    "neg": "negative",
}
LABELS_SHOWN = 12
LIST_SEPARATORS, NAME_SEPARATORS = "|;,", " /+&"  # the latter are also usual within one name


def labels_of(examples: Iterable[Example]) -> Iterator[str]:
    for example in examples:
        if example.target is not None:
            yield from [example.target] if isinstance(example.target, str) else example.target


def found_labels(examples: Iterable[Example]) -> list[str]:
    """Each label in its commonest spelling, in order: as numbers if they are, and otherwise as words."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(labels_of(examples)).most_common():
        spellings.setdefault(label_key(label), label)
    labels = list(spellings.values())
    numbered = all(re.fullmatch(r"[+-]?\d{1,18}", label) for label in labels)
    return sorted(labels, key=lambda label: (int(label) if numbered else 0, label_key(label)))


def spellings(found: Iterable[str], labels: Sequence[str], *, declared: bool) -> dict[str, str | None]:
    """What each spelling means, for those that mean one of `labels`. Of `declared` ones, numbers are positions."""
    known: dict[str, str | None] = {}
    if declared:
        known = dict.fromkeys(NO_LABEL)
        if not any(label.lstrip("-").isdecimal() for label in labels):
            known |= {str(position): label for position, label in enumerate(labels)}
        known |= {_meaning(label): label for label in labels}
    known |= {label_key(label): label for label in labels}
    keys = {spelling: (label_key(spelling), _meaning(spelling) if declared else "") for spelling in found}
    return {spelling: known[key] for spelling, own in keys.items() for key in reversed(own) if key in known}


def respelled(examples: Sequence[Example], labels: Sequence[str], *, declared: bool) -> list[Example]:
    """Examples with their labels spelled as in `labels`. Another label is an error if those were `declared`."""
    meaning = spellings(set(labels_of(examples)), labels, declared=declared)

    def one(example: Example, label: str) -> str | None:
        if declared and label not in meaning:
            raise InputError(f'{example.place}: the label "{label[:40]}" is not one of the task\'s: {shown(labels)}.')
        return meaning.get(label, label)

    def whole(example: Example) -> Example:
        target = example.target
        if isinstance(target, tuple):
            tags = tuple(one(example, tag) for tag in target)
            return replace(example, target=None if None in tags else tags)
        return (
            example
            if target is None or meaning.get(target) == target
            else replace(example, target=one(example, target))
        )

    return list(map(whole, examples))


def renamed(outputs: Sequence[str], label_map: Mapping[str, str]) -> list[str]:
    """A model's labels after --label-map."""
    keys = {label_key(name): new for name, new in label_map.items()}
    for name in label_map:
        if label_key(name) not in map(label_key, outputs):
            raise InputError(
                f"--label-map: the model has no label {name}.{did_you_mean(name, outputs)} It has {shown(outputs)}."
            )
    return [keys.get(label_key(name), name) for name in outputs]


def match_outputs(outputs: Sequence[str], labels: Sequence[str], *, declared: bool) -> list[str]:
    """The data's name for each of a model's outputs. A small file need not have them all, but a task must."""
    by_name = {_meaning(label): label for label in labels} | {label_key(label): label for label in labels}
    names = [by_name.get(label_key(name)) or by_name.get(_meaning(name)) for name in outputs]
    if not any(names):  # as in "4 stars"
        names = [by_name.get(name.partition(" ")[0]) if name[:1].isdecimal() else None for name in outputs]
    if any(names) and (not declared or set(names) == set(labels)):
        return [name or output for name, output in zip(names, outputs, strict=True)]

    positions = [str(position) for position in range(len(outputs))]
    is_nameless = [name.lower().removeprefix("label_") for name in outputs] == positions
    if is_nameless and declared and len(labels) == len(outputs):
        guess = list(labels)
    elif not any(names) and set(labels) <= set(positions):
        guess = positions
    else:
        odd = next((output for name, output in zip(names, outputs, strict=True) if not name), outputs[0])
        raise InputError(
            f"The model's labels are {shown(outputs)}, and the data's {shown(labels)}. "
            f"Say which is which, as in --label-map {odd}=LABEL,..."
        )
    pairs = [f"{output}={name}" for output, name in zip(outputs, guess, strict=True)]
    warn(f"The labels share no names, so they were matched in order: {shown(pairs)}. --label-map changes that.")
    return guess


def label_positions(wanted: Sequence[str], labels: Sequence[str]) -> list[int | None]:
    """Where each of the `wanted` is among `labels`, by its name or else its meaning."""
    places = {spelled(label): place for spelled in (_meaning, label_key) for place, label in enumerate(labels)}
    return [places.get(label_key(name), places.get(_meaning(name))) for name in wanted]


def shown(labels: Sequence[str]) -> str:
    more = len(labels) - LABELS_SHOWN
    return ", ".join(label[:60] for label in labels[:LABELS_SHOWN]) + f" and {more:,} more" * (more > 0)


def _meaning(label: str) -> str:
    return SYNONYMS.get(label_key(label), label_key(label))


def joined_labels(labels: Collection[str]) -> str | None:
    """One of a column's different labels that looks like several of the others, joined."""
    alone = set(labels)
    for separator in LIST_SEPARATORS + NAME_SEPARATORS:
        split = {label: {part.strip() for part in label.split(separator)} - {""} for label in labels}
        uses = Counter(part for parts in split.values() for part in parts)
        for label, parts in split.items():
            if len(parts) < 2 or is_number(label):
                continue
            is_list = separator in LIST_SEPARATORS and (parts & alone or all(uses[part] > 1 for part in parts))
            if is_list or parts <= alone:
                return label
    return None


def joined_numbers(labels: Sequence[str], column: str) -> str | None:
    """One of a column's labels, such as 0,3, that may be two classes' numbers as well as a decimal."""
    joined = [label for label in labels if not label.isdecimal()]
    if not all(re.fullmatch(r"\d{1,4}(?:, ?(?:0|[1-9]\d{0,3}))+", label) for label in joined):
        return None
    are_halves = all(label.partition(",")[2] in ("0", "5") for label in joined)
    are_thousands = all(re.fullmatch(r"\d{1,3}(?:,\d{3})+", label) for label in joined)
    # Few measurements are whole numbers, but many rows have a single label.
    is_likely = 3 * len(joined) <= 2 * len(labels) or label_key(column) in ("labels", "tags", "classes")
    return joined[0] if is_likely and not (are_halves or are_thousands) else None
