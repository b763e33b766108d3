"""ELECTRA and MCL steps without multicourse's own, as a careful user would write them with transformers.

Each has tied embeddings, mixed precision, clipping and fused AdamW, and logs no figure.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from transformers import AutoModel, AutoModelForMaskedLM

from multicourse.courses.clm import UNCORRUPTED_SHARE
from multicourse.courses.course import DetectionHead
from multicourse.models.packed import vocabulary_logits
from multicourse.pretrain.cost import ACCUSED, CAUGHT

RATE, MASKED_SHARE = 0.15, 0.85
IGNORED = -100


def trained_flags(tampered: Tensor) -> Tensor:
    """What a trained discriminator would flag."""
    return _uniform(tampered) < torch.where(tampered, CAUGHT, ACCUSED)


class Stock(nn.Module):
    """transformers' own models and losses. The courses share one detection head."""

    def __init__(self, blueprint: Any, settings: Any, attention: str) -> None:
        super().__init__()
        generator, encoder = copy.deepcopy(blueprint.generator), copy.deepcopy(blueprint.encoder)
        self.generator = AutoModelForMaskedLM.from_config(generator, attn_implementation=attention)
        self.encoder = AutoModel.from_config(encoder, attn_implementation=attention)
        self.encoder.embeddings = self.generator.base_model.embeddings
        self.head = DetectionHead(encoder.hidden_size)
        self.settings, self.tokenizer = settings, blueprint.tokenizer
        self.mask_id, self.last_special_id = self.tokenizer.mask_token_id, max(self.tokenizer.all_special_ids)

    def forward(self, ids: Tensor) -> Tensor:
        if self.settings.schedule == "mixed":
            return self.teach_mixed(ids)
        chosen = self.choose(ids, RATE)
        loss = self.teach("rtd", ids.masked_fill(chosen & (_uniform(ids) < MASKED_SHARE), self.mask_id), chosen, ids)
        if "std" in self.settings.courses:
            chosen = self.choose(ids, RATE)
            loss = loss + self.teach("std", ids.masked_scatter(chosen, ids[chosen].roll(1)), chosen, ids)
        if "itd" in self.settings.courses:
            inserted = self.choose(ids, RATE / (1 + RATE))
            widened = ids.gather(1, (~inserted).cumsum(1) - 1).masked_fill(inserted, self.mask_id)
            with torch.no_grad():
                filled = widened.masked_scatter(inserted, _sampled(self.generate(widened, inserted, None)[1]))
            loss = loss + self.detection_loss(self.encoder(filled).last_hidden_state, inserted)
        return loss

    def teach(self, course: str, corrupted: Tensor, chosen: Tensor, ids: Tensor) -> Tensor:
        generator_loss, logits = self.generate(corrupted, chosen, ids)
        filled = ids.masked_scatter(chosen, _sampled(logits))
        replaced = filled != ids
        loss = generator_loss + self.detection_loss(self.encoder(filled).last_hidden_state, replaced)
        if f"re-{course}" not in self.settings.courses:
            return loss
        flagged = trained_flags(replaced)
        caught = flagged & replaced
        again = torch.where(caught, self.mask_id if course == "rtd" else corrupted, ids)
        states = self.encoder(torch.where(caught, ids, filled)).last_hidden_state
        return loss + self.generate(again, caught, ids)[0] + self.detection_loss(states, replaced, flagged != replaced)

    def teach_mixed(self, ids: Tensor) -> Tensor:
        """A lower bound on the default recipe's work: masks stand in for all its corruptions, and `rep` is left out."""
        chosen = self.choose(ids, RATE)
        generator_loss, logits = self.generate(ids.masked_fill(chosen, self.mask_id), chosen, ids)
        filled = ids.masked_scatter(chosen, _sampled(logits))
        states = self.encoder(filled).last_hidden_state
        corrective_loss = self.predict(states, self.choose(ids, RATE * 2 / 3 + UNCORRUPTED_SHARE * (1 - RATE)), ids)[0]
        return generator_loss + self.detection_loss(states, filled != ids) + corrective_loss

    def choose(self, ids: Tensor, rate: float) -> Tensor:
        return (_uniform(ids) < rate) & (ids > self.last_special_id)

    def generate(self, corrupted: Tensor, chosen: Tensor, ids: Tensor | None) -> tuple[Any, Tensor]:
        return self.predict(self.generator.base_model(corrupted).last_hidden_state, chosen, ids)

    def predict(self, states: Tensor, chosen: Tensor, ids: Tensor | None) -> tuple[Any, Tensor]:
        """The loss and the chosen tokens' logits, as a masked language model's own `forward` computes them."""
        logits = vocabulary_logits(self.generator, states)
        loss = None if ids is None else cross_entropy(logits.flatten(0, 1), ids.masked_fill(~chosen, IGNORED).flatten())
        return loss, logits.detach()[chosen]

    def detection_loss(self, states: Tensor, labels: Tensor, where: Tensor | None = None) -> Tensor:
        weight = None if where is None else where.float()
        loss = binary_cross_entropy_with_logits(self.head(states).float(), labels.float(), weight)
        return self.settings.discriminator_weight * loss


class StockWithSparseHead(Stock):
    """The vocabulary head runs only where a token is predicted."""

    def predict(self, states: Tensor, chosen: Tensor, ids: Tensor | None) -> tuple[Any, Tensor]:
        logits = vocabulary_logits(self.generator, states[chosen])
        return None if ids is None else cross_entropy(logits, ids[chosen]), logits.detach()


class ElectraPytorch(Stock):
    """The electra-pytorch package, around the same two models."""

    def __init__(self, blueprint: Any, settings: Any, attention: str) -> None:
        from electra_pytorch import Electra

        if settings.courses != ["rtd"]:
            raise ValueError("electra-pytorch has only RTD.")
        super().__init__(blueprint, settings, attention)
        self.generator.register_forward_hook(lambda _model, _inputs, output: output.logits)
        self.encoder.register_forward_hook(lambda _model, _inputs, output: self.head(output.last_hidden_state))
        self.electra = Electra(
            self.generator,
            self.encoder,
            mask_token_id=self.mask_id,
            pad_token_id=self.tokenizer.pad_token_id,
            mask_ignore_token_ids=[self.tokenizer.cls_token_id, self.tokenizer.sep_token_id],
        )

    def forward(self, ids: Tensor) -> Tensor:
        return self.electra(ids).loss


def training_step(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Callable[[Sequence[Tensor]], None]:
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, eps=1e-6, fused=True)

    def step(micro_batches: Sequence[Tensor]) -> None:
        optimizer.zero_grad()
        for ids in micro_batches:
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = model(ids.to(device))
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    return step


def _uniform(like: Tensor) -> Tensor:
    return torch.rand_like(like, dtype=torch.float32)


def _sampled(logits: Tensor) -> Tensor:
    return torch.multinomial(logits.float().softmax(dim=-1), 1).squeeze(1)
