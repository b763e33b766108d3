"""ELECTRA steps without multicourse, as a careful user would write them.

Each has tied embeddings, mixed precision, clipping and fused AdamW, and reads no figure back from the device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import ElectraForMaskedLM, ElectraForPreTraining

CLS, PAD, SEP, UNK, MASK = SPECIAL_IDS = range(5)
MASK_RATE, MASKED_SHARE, DISCRIMINATOR_WEIGHT = 0.15, 0.85, 50


class Stock(nn.Module):
    """transformers' own ELECTRA models and losses."""

    def __init__(self, generator_config: Any, discriminator_config: Any) -> None:
        super().__init__()
        self.generator = ElectraForMaskedLM(generator_config)
        self.discriminator = ElectraForPreTraining(discriminator_config)
        self.discriminator.electra.embeddings = self.generator.electra.embeddings

    def forward(self, ids: Tensor) -> Tensor:
        chosen = (torch.rand_like(ids, dtype=torch.float32) < MASK_RATE) & (ids >= len(SPECIAL_IDS))
        masked = ids.masked_fill(chosen & (torch.rand_like(ids, dtype=torch.float32) < MASKED_SHARE), MASK)
        generator_loss, logits = self.generate(masked, chosen, ids)
        samples = torch.multinomial(logits.detach().float().softmax(dim=-1), 1).squeeze(1)
        filled = ids.masked_scatter(chosen, samples)
        return generator_loss + DISCRIMINATOR_WEIGHT * self.discriminator(filled, labels=filled != ids).loss

    def generate(self, masked: Tensor, chosen: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        output = self.generator(masked, labels=ids.masked_fill(~chosen, -100))
        return output.loss, output.logits[chosen]


class StockWithSparseHead(Stock):
    """The generator taken apart, so that its vocabulary head runs only where tokens are drawn."""

    def generate(self, masked: Tensor, chosen: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        states = self.generator.electra(masked).last_hidden_state[chosen]
        logits = self.generator.generator_lm_head(self.generator.generator_predictions(states))
        return cross_entropy(logits, ids[chosen]), logits


class ElectraPytorch(Stock):
    """The electra-pytorch package, around the same two models."""

    def __init__(self, generator_config: Any, discriminator_config: Any) -> None:
        from electra_pytorch import Electra

        super().__init__(generator_config, discriminator_config)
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
