"""What an encoder without a head predicts: each text's vector. Imports no torch, so that an ONNX export needs none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from multicourse.errors import InputError
from multicourse.finetune.kinds import classification
from multicourse.finetune.kinds.base import Kind
from multicourse.finetune.kinds.features import MOST_CHARACTERS_IN_A_TOKEN, Feature
from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.task import Task
from multicourse.io.writers import Vector

VECTOR = "vector"
ONE_TEXT = Task(name=VECTOR, kind=classification.SPEC.name, text=[[]], long_texts="cut")  # files are read as for this
DECIMALS = 8  # more would only be fp32's rounding, and take twice the room as text


@dataclass(frozen=True)
class Prompting:
    """What a sentence encoder does to a text before it reads it."""

    prompt: str = ""  # goes before each text
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name
    pools_prompt: bool = True
    lower_cases: bool = False

    def with_prompt(self, asked: str | None) -> "Prompting":
        """A bare word is a prompt's name, so that a mistyped one is never put before the texts."""
        named = {"none": "", **self.prompts}
        if asked and asked.isidentifier() and asked not in named:
            raise InputError(
                f"--prompt {asked}: the model's prompts are {', '.join(named)}. "
                f'Give one of your own with its punctuation or space, such as "{asked}: ".'
            )
        return self if asked is None else replace(self, prompt=named.get(asked, asked))


@dataclass
class Vectors(Kind):
    prompting: Prompting = field(default_factory=Prompting)

    @property
    def unpooled_tokens(self) -> int:
        """How many tokens at the start of each input are left out of its vector."""
        if self.prompting.pools_prompt or not self.prompting.prompt:
            return 0
        (alone,) = self.features([Example(("",))])
        return len(alone.ids) - 1

    def features(self, examples: Sequence[Example]) -> list[Feature]:
        """Spaces around a text count, as in sentence-transformers."""
        longest = self.featurizer.seq_len * MOST_CHARACTERS_IN_A_TOKEN
        texts = (self.prompting.prompt + example.texts[0][:longest] for example in examples)
        tokens = self.featurizer.tokens(map(str.lower, texts) if self.prompting.lower_cases else texts)
        return [self.featurizer.framed(number, own.ids) for number, own in enumerate(tokens)]

    def logits(self, output: Any) -> Any:
        return output.vector

    def loss(self, logits: Any, features: Sequence[Feature]) -> NoReturn:
        raise InputError("An encoder without a head has no loss on labelled rows.")

    def outputs(self, logits: np.ndarray, features: Sequence[Feature]) -> list[Any]:
        return list(logits)

    def predictions(
        self, examples: Sequence[Example], features: Sequence[Feature], outputs: Sequence[Any]
    ) -> list[Prediction]:
        return [Prediction(None, {VECTOR: Vector(row.astype(float).round(DECIMALS).tolist())}) for row in outputs]
