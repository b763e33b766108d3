"""The model that an export is made from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModel

from multicourse.finetune.kinds.features import Feature, Featurizer
from multicourse.finetune.model.heads import SavedHeads
from multicourse.finetune.model.networks import longest_input
from multicourse.finetune.model.task_model import has_task_head
from multicourse.models.folder import locate
from multicourse.models.loading import load_any_config, load_model, load_stored_config
from multicourse.models.tokenization import load_tokenizer


def is_task_model(location: str) -> bool:
    return has_task_head(load_stored_config(location)) or bool(SavedHeads.read(location).heads)


@dataclass(frozen=True)
class Encoder:
    """Any model, without its heads."""

    network: Any
    tokenizer: Any
    featurizer: Featurizer

    @staticmethod
    def load(location: str) -> "Encoder":
        config, tokenizer = load_any_config(location), load_tokenizer(locate(location))
        featurizer = Featurizer.for_model(tokenizer, config, longest_input(config, tokenizer))
        return Encoder(load_model(AutoModel, location, config=config)[0].eval(), tokenizer, featurizer)

    @staticmethod
    def pick(output: Any) -> Tensor:
        return output.last_hidden_state

    @torch.no_grad()
    def states(self, features: Sequence[Feature]) -> np.ndarray:
        return self.pick(self.network(**self.featurizer.padded(features))).numpy()
