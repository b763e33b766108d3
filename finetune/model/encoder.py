"""Any model as an encoder without a head, which gives vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AutoModel

from multicourse.errors import InputError
from multicourse.finetune.kinds.base import InferenceConfig
from multicourse.finetune.kinds.features import Featurizer
from multicourse.finetune.model.heads import SavedHeads
from multicourse.finetune.model.task_model import SavedModel, TaskModel, has_task_head
from multicourse.finetune.model.vectors import ONE_TEXT, Prompting, Vectors
from multicourse.models.folder import locate, token_limit
from multicourse.models.loading import load_any_config, load_model, load_stored_config
from multicourse.models.pooling import Pooling
from multicourse.models.tokenization import load_tokenizer
from multicourse.models.vectors import Pooler
from multicourse.train.cluster import Cluster
from multicourse.train.hardware import choose_precision, local_device, tune_for_cpu


class Encoded(NamedTuple):
    last_hidden_state: Tensor
    vector: Tensor


class VectorNetwork(nn.Module):
    def __init__(self, body: Any, pooler: Pooler) -> None:
        super().__init__()
        self.base_model, self.config, self.pooler = body, body.config, pooler

    def forward(self, unpooled_tokens: Tensor | None = None, **inputs: Tensor) -> Encoded:
        states = self.base_model(**inputs).last_hidden_state
        return Encoded(states, self.pooler(states, inputs["attention_mask"], unpooled_tokens))


@dataclass(frozen=True)
class SavedEncoder(SavedModel):
    """A sentence encoder has its own pooling. Any other model gives the mean of its states, scaled to length 1."""

    pooling: Pooling

    @staticmethod
    def open_encoder(location: str) -> "SavedEncoder":
        config, tokenizer = load_any_config(location), load_tokenizer(locate(location))
        if getattr(config, "is_encoder_decoder", False):
            raise InputError(f"{location} is a {config.model_type} model, and not an encoder.")
        longest = token_limit(config, tokenizer)
        pooling = Pooling.read(location) or Pooling.mean(config.hidden_size, longest)
        prompting = Prompting(pooling.default_prompt, pooling.prompts, pooling.pools_prompt, pooling.lower_cases)
        cut_at = InferenceConfig(token_limit(config, tokenizer, pooling))
        return SavedEncoder(
            location, ONE_TEXT, cut_at, [], [], longest, config, tokenizer, None, pooling, prompting=prompting
        )

    def load(
        self,
        inference_config: InferenceConfig,
        labels: Sequence[str],
        precision: str,
        cluster: Cluster | None = None,
        *,
        as_stored: bool = False,
    ) -> TaskModel:
        """Vectors are compared with stored ones, so they are in fp32 unless another precision is asked for."""
        cluster = cluster or Cluster(local_device())
        featurizer = Featurizer.for_model(self.tokenizer, self.config, inference_config.seq_len)
        kind = Vectors(featurizer, inference_config, prompting=self.prompting or Prompting())
        pooler = Pooler.of(self.pooling, kind.unpooled_tokens)
        body, _ = load_model(AutoModel, self.location, config=self.config)
        network = VectorNetwork(body, pooler).to(cluster.device).eval()
        tune_for_cpu(cluster.device)
        precision = choose_precision("fp32" if precision == "auto" else precision, cluster.device)
        return TaskModel(network, kind, precision, cluster)


def is_task_model(location: str) -> bool:
    return has_task_head(load_stored_config(location)) or bool(SavedHeads.read(location).heads)
