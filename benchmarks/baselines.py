"""ELECTRA and MCL steps without multicourse, as a careful user would write them.

Each has tied embeddings, mixed precision, clipping and fused AdamW, and logs no figure.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from transformers import ElectraForMaskedLM, ElectraForPreTraining

from multicourse.pretrain.cost import ACCUSED, CAUGHT

CLS, PAD, SEP, UNK, MASK = SPECIAL_IDS = range(5)
RATE, MASKED_SHARE, DISCRIMINATOR_WEIGHT = 0.15, 0.85, 50


def trained_verdicts(tampered: Tensor) -> Tensor:
    """A new discriminator soon flags nothing, which would leave self-correction less to do than in a real run."""
    return torch.rand_like(tampered, dtype=torch.float32) < torch.where(tampered, CAUGHT, ACCUSED)


class Stock(nn.Module):
    """transformers' own ELECTRA models and losses. The courses share one detection head."""

    def __init__(self, generator_config: Any, discriminator_config: Any, courses: Collection[str]) -> None:
        super().__init__()
        self.generator = ElectraForMaskedLM(generator_config)
        self.discriminator = ElectraForPreTraining(discriminator_config)
        self.discriminator.electra.embeddings = self.generator.electra.embeddings
        self.courses = courses

    def forward(self, ids: Tensor) -> Tensor:
        chosen = _chosen(ids, RATE)
        masked = ids.masked_fill(chosen & (torch.rand_like(ids, dtype=torch.float32) < MASKED_SHARE), MASK)
        loss = self.teach("rtd", masked, chosen, ids)
        if "std" in self.courses:
            chosen = _chosen(ids, RATE)
            loss = loss + self.teach("std", ids.masked_scatter(chosen, ids[chosen].roll(1)), chosen, ids)
        if "itd" in self.courses:
            inserted = _chosen(ids, RATE / (1 + RATE))
            widened = ids.gather(1, (~inserted).cumsum(1) - 1).masked_fill(inserted, MASK)
            with torch.no_grad():
                filled = widened.masked_scatter(inserted, _sampled(self.generate(widened, inserted, None)[1]))
            loss = loss + DISCRIMINATOR_WEIGHT * self.discriminator(filled, labels=inserted).loss
        return loss

    def teach(self, course: str, corrupted: Tensor, chosen: Tensor, ids: Tensor) -> Tensor:
        generator_loss, logits = self.generate(corrupted, chosen, ids)
        filled = ids.masked_scatter(chosen, _sampled(logits))
        replaced = filled != ids
        loss = generator_loss + DISCRIMINATOR_WEIGHT * self.discriminator(filled, labels=replaced).loss
        if f"re-{course}" not in self.courses:
            return loss
        flagged = trained_verdicts(replaced)
        caught = flagged & replaced
        loss = loss + self.generate(torch.where(caught, MASK if course == "rtd" else corrupted, ids), caught, ids)[0]
        verdicts = self.discriminator(torch.where(caught, ids, filled)).logits.float()
        again = binary_cross_entropy_with_logits(verdicts, replaced.float(), weight=(flagged != replaced).float())
        return loss + DISCRIMINATOR_WEIGHT * again

    def generate(self, corrupted: Tensor, chosen: Tensor, ids: Tensor | None) -> tuple[Any, Tensor]:
        output = self.generator(corrupted, labels=None if ids is None else ids.masked_fill(~chosen, -100))
        return output.loss, output.logits.detach()[chosen]


class StockWithSparseHead(Stock):
    """The generator taken apart, so that its vocabulary head runs only where tokens are drawn."""

    def generate(self, corrupted: Tensor, chosen: Tensor, ids: Tensor | None) -> tuple[Any, Tensor]:
        states = self.generator.electra(corrupted).last_hidden_state[chosen]
        logits = self.generator.generator_lm_head(self.generator.generator_predictions(states))
        return None if ids is None else cross_entropy(logits, ids[chosen]), logits.detach()


class ElectraPytorch(Stock):
    """The electra-pytorch package, around the same two models. It has only RTD."""

    def __init__(self, generator_config: Any, discriminator_config: Any, courses: Collection[str]) -> None:
        from electra_pytorch import Electra

        super().__init__(generator_config, discriminator_config, courses)
        for model in (self.generator, self.discriminator):
            model.register_forward_hook(lambda _model, _inputs, output: output.logits)
        self.electra = Electra(
            self.generator, self.discriminator, mask_token_id=MASK, pad_token_id=PAD, mask_ignore_token_ids=[CLS, SEP]
        )

    def forward(self, ids: Tensor) -> Tensor:
        return self.electra(ids).loss


def training_step(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Callable[[Tensor], None]:
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, eps=1e-6, fused=True)

    def step(ids: Tensor) -> None:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(ids.to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _chosen(ids: Tensor, rate: float) -> Tensor:
    return (torch.rand_like(ids, dtype=torch.float32) < rate) & (ids >= len(SPECIAL_IDS))


def _sampled(logits: Tensor) -> Tensor:
    return torch.multinomial(logits.float().softmax(dim=-1), 1).squeeze(1)
