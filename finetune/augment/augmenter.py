"""Edited copies of an example, with its label or its answers intact."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from multicourse.console import say, warn
from multicourse.errors import InputError
from multicourse.finetune.augment.edits import Span, Synonyms, edited
from multicourse.finetune.augment.settings import EditSettings
from multicourse.finetune.augment.synonyms import installed_wordnet, is_wordnet, wordnet_at
from multicourse.finetune.task.examples import Example

USUAL_MASKED_MODEL = "distilbert/distilbert-base-uncased"
NEED_SYNONYMS = {"replace", "insert"}
KINDS = ("classification", "regression", "qa")
WORDNET_ADVICE = "Install Debian's wordnet-base, or NLTK's wordnet data."


@dataclass(frozen=True)
class Augmenter:
    operations: Sequence[str]
    alpha: float
    source: str  # as --synonyms would name it
    synonyms: Synonyms | None

    @staticmethod
    def load(settings: EditSettings) -> "Augmenter":
        """Says where the synonyms come from."""
        source, synonyms = _source(settings.synonyms) if NEED_SYNONYMS & set(settings.operations) else ("none", None)
        operations = [name for name in dict.fromkeys(settings.operations) if synonyms or name not in NEED_SYNONYMS]
        if not operations:
            raise InputError(f"--operations {','.join(settings.operations)} needs synonyms. {WORDNET_ADVICE}")
        say(f"Edits: {', '.join(operations)}. Synonyms: {'WordNet' if source == 'wordnet' else source}.")
        return Augmenter(operations, settings.alpha, source, synonyms)

    def copy(self, example: Example, kind: str, key: int) -> tuple[Example, str | None]:
        """A copy, and its operation. One that would change nothing gives way to the next, and at last to None."""
        chance = Random(key)
        for operation in chance.sample(self.operations, len(self.operations)):
            if (copy := self._edited(example, kind, operation, chance)).texts != example.texts:
                return copy, operation
        return example, None

    def _edited(self, example: Example, kind: str, operation: str, chance: Random) -> Example:
        def edit(text: str, kept: Sequence[Span] = ()) -> tuple[str, list[Span]]:
            return edited(text, kept, operation, self.alpha, self._synonyms_of_content, chance)

        if kind != "qa":
            return replace(example, texts=tuple(edit(text)[0] for text in example.texts))
        question, context = example.texts
        spans = [answer.span for answer in example.target if answer.span]
        context, moved = edit(context, spans)
        places = dict(zip(spans, moved, strict=True))
        answers = tuple(answer._replace(span=places.get(answer.span)) for answer in example.target)
        return replace(example, texts=(question, context), target=answers)

    def _synonyms_of_content(self, text: str, words: Sequence[Span]) -> list[list[str]]:
        """As in the paper, stop words have none. Nor have numbers."""
        from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

        assert self.synonyms
        content = [
            own for own in words if text[own[0]].isalpha() and text[slice(*own)].lower() not in ENGLISH_STOP_WORDS
        ]
        found = dict(zip(content, self.synonyms(text, content), strict=True))
        return [found.get(word, []) for word in words]


def require_editable(kind: str) -> None:
    if kind not in KINDS:
        raise InputError(f"Augmentation is for {', '.join(KINDS)}, and this task is {kind}.")


def _source(asked: str) -> tuple[str, Synonyms | None]:
    if asked == "none":
        return asked, None
    if asked not in ("auto", "wordnet"):
        return asked, wordnet_at(path) if is_wordnet(path := Path(asked).expanduser()) else _masked_model(asked)
    if found := installed_wordnet():
        return "wordnet", wordnet_at(found)
    if asked == "wordnet":
        raise InputError(f"--synonyms wordnet: it is not installed. {WORDNET_ADVICE}")
    warn(f"WordNet is not installed, so a masked model stands in. {WORDNET_ADVICE}")
    try:
        return USUAL_MASKED_MODEL, _masked_model(USUAL_MASKED_MODEL)
    except InputError as error:
        warn(f"{error} Without synonyms, words are only swapped and deleted.")
        return "none", None


def _masked_model(location: str) -> Synonyms:
    from multicourse.finetune.augment.masked import MaskedModel  # WordNet needs no torch

    return MaskedModel(location)
