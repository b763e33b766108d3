"""The generator, the discriminator, its heads and any teacher, as one module."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForMaskedLM

from multicourse.courses.curriculum import AUXILIARY_LOSSES
from multicourse.courses.sequences import Sequences
from multicourse.models.kernels import align_outputs, recompute_activations, use_fast_kernels
from multicourse.models.loading import has_dropout
from multicourse.models.packed import PLAINLY, Execution, encode_packed, vocabulary_logits
from multicourse.pretrain.model.blueprint import Blueprint
from multicourse.pretrain.model.heads import DetectionHeads


class DisentangledEmbedding(nn.Module):
    """The generator's table, out of the discriminator's reach, plus a table of its own that starts at zero."""

    def __init__(self, shared: nn.Embedding) -> None:
        super().__init__()
        self.shared = shared
        self.delta = nn.Embedding.from_pretrained(
            torch.zeros_like(shared.weight), freeze=False, padding_idx=shared.padding_idx
        )

    @property
    def weight(self) -> Tensor:
        return self.shared.weight.detach() + self.delta.weight

    def forward(self, ids: Tensor) -> Tensor:
        with torch.no_grad():
            shared = self.shared(ids)
        return shared + self.delta(ids)


class Networks(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint
        # A shared tensor takes the name of its first owner, so checkpoints depend on this order.
        self.generator: Any = AutoModelForMaskedLM.from_config(copy.deepcopy(blueprint.generator), dtype=torch.float32)
        self.discriminator: Any = AutoModel.from_config(copy.deepcopy(blueprint.encoder), dtype=torch.float32)
        self.heads = DetectionHeads(blueprint.findings, blueprint.encoder.hidden_size, blueprint.shared_head)
        for loss in (AUXILIARY_LOSSES[name] for name in blueprint.auxiliary):
            self.add_module(loss.head_name, loss.new_head(self.discriminator))
        self.teacher: Any = None
        if blueprint.teacher:
            self.teacher = AutoModel.from_config(copy.deepcopy(blueprint.teacher), dtype=torch.float32)
            self.teacher.eval().requires_grad_(False)
        self.generator_is_frozen, self.uses_dropout = False, True
        self._execution = PLAINLY
        if getattr(self.discriminator, "pooler", None) is not None:  # no loss reads it; it is exported as it came
            self.discriminator.pooler.requires_grad_(False)

        embeddings = self.generator.base_model.embeddings
        if blueprint.sharing == "whole":
            for name, part in self.generator.base_model.named_children():
                setattr(self.discriminator, name, part)
        elif blueprint.sharing == "tied":
            self.discriminator.embeddings = embeddings
        elif blueprint.sharing == "disentangled":
            for name, table in embeddings.named_children():
                if isinstance(table, nn.Embedding):
                    setattr(self.discriminator.embeddings, name, DisentangledEmbedding(table))

    def speed_up(self, execution: Execution) -> None:
        """Switch to the fast kernels. No weight changes."""
        self._execution = execution
        for model in (self.generator, self.discriminator):
            use_fast_kernels(model)
            if execution.recompute and model.config.model_type == "deberta-v2":  # it runs its own layers
                recompute_activations(model)
        align_outputs(self.generator.get_output_embeddings())

    def predict(self, text: Sequences, wanted: Tensor) -> Tensor:
        """The generator's logits [wanted, vocabulary], for indices into the flattened rows."""
        return vocabulary_logits(self.generator, self._states(self.generator.base_model, text, wanted))

    def encode(self, text: Sequences, wanted: Tensor | None = None) -> Tensor:
        """The discriminator's states [rows, length, width], or [wanted, width]."""
        return self._states(self.discriminator, text, wanted)

    @torch.no_grad()
    def teachers_states(self, text: Sequences) -> tuple[Tensor, Tensor]:
        """Those of its middle layer, or of the student's depth if that is more, and its last."""
        layers: list[Tensor] = []
        last = encode_packed(self.teacher, text.ids, text.documents, None, self.execution, text.max_spans, layers)
        middle = layers[max(len(layers) // 2, self.blueprint.encoder.num_hidden_layers) - 1]
        return getattr(self.teacher, "final_norm", nn.Identity())(middle), last

    def auxiliary_head(self, loss: str) -> nn.Module:
        return self.get_submodule(AUXILIARY_LOSSES[loss].head_name)

    @property
    def execution(self) -> Execution:
        """An evaluation is short, and its last batch has another shape, so it is not worth compiling."""
        return self._execution if self.training else PLAINLY

    @property
    def has_deberta(self) -> bool:
        return "deberta-v2" in (self.blueprint.encoder.model_type, self.blueprint.generator.model_type)

    @property
    def encoder_is_deterministic(self) -> bool:
        return not (self.training and has_dropout(self.blueprint.encoder))

    def freeze_generator(self) -> None:
        """Tied embeddings go on learning, as the discriminator's."""
        self.generator_is_frozen = True
        self.generator.requires_grad_(False)
        if self.blueprint.sharing == "tied":
            self.discriminator.embeddings.requires_grad_(True)

    def freeze_vocabulary_head(self) -> None:
        """Of a lone network. DDP and ZeRO want a gradient for every weight that is not frozen."""
        self.generator.requires_grad_(False).base_model.requires_grad_(True)

    def train(self, mode: bool = True) -> Self:
        self.generator.train(mode and not self.generator_is_frozen)
        self.discriminator.train(mode and self.uses_dropout)
        self.training = mode
        return self

    def encoder_state(self) -> dict[str, Tensor]:
        """The discriminator's weights as a stock model holds them, with disentangled tables added up."""
        state = self.discriminator.state_dict()
        for name, table in self._disentangled_tables().items():
            del state[f"{name}.shared.weight"], state[f"{name}.delta.weight"]
            state[f"{name}.weight"] = table.weight.detach()
        return state

    def load_encoder_state(self, stock: Mapping[str, Tensor]) -> None:
        """The reverse of `encoder_state`. The generator's weights must be in place."""
        state = dict(stock)
        for name, table in self._disentangled_tables().items():
            state[f"{name}.shared.weight"] = table.shared.weight.detach()
            state[f"{name}.delta.weight"] = state.pop(f"{name}.weight") - table.shared.weight.detach()
        self.discriminator.load_state_dict(state)

    def _states(self, body: Any, text: Sequences, wanted: Tensor | None) -> Tensor:
        return encode_packed(body, text.ids, text.documents, wanted, self.execution, text.max_spans)

    def _disentangled_tables(self) -> dict[str, DisentangledEmbedding]:
        modules = self.discriminator.named_modules()
        return {name: module for name, module in modules if isinstance(module, DisentangledEmbedding)}
