"""The one way from texts to vectors: a pooling of their tokens' states, and a loop over batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor, nn
from torch.nn import functional

from multicourse.errors import InputError, first_line
from multicourse.models.batching import BATCH_TOKENS, by_length
from multicourse.models.pooling import MODE_SWITCHES, Module, Pooling
from multicourse.train.stage import moved

Pool = Callable[[Tensor, Tensor], Tensor]  # from a batch's states and its mask to a vector for each row
Pad = Callable[[Sequence[Any]], Mapping[str, Tensor]]  # from features to a network's inputs


class Pooler(nn.Module):
    """From states to vectors, as sentence-transformers computes them. By default that is their mean."""

    def __init__(
        self,
        modes: Sequence[str] = ("mean",),
        layers: Sequence[nn.Module] = (),
        width: int | None = None,
        unpooled: int = 0,
    ) -> None:
        """A vector keeps its first `width` numbers, and leaves out a text's first `unpooled` tokens."""
        super().__init__()
        self.unpooled = unpooled
        self.modes, self.layers, self.width = list(modes), nn.Sequential(*layers).requires_grad_(False), width

    @staticmethod
    def of(pooling: Pooling | None, unpooled: int = 0, *, scaled: bool = True) -> "Pooler":
        """A sentence encoder's own. Unless `scaled`, it leaves out a last step that scales vectors to length 1."""
        if not pooling:
            return Pooler()
        first, *modules = [module for module in pooling.modules if module.kind != "Dropout"]
        if first.kind != "Pooling" or not set(pooling.modes) <= MODE_SWITCHES.keys():
            raise _unknown(first.kind if first.kind != "Pooling" else " and ".join(pooling.modes))
        if not scaled and modules and modules[-1].kind == "Normalize":
            modules.pop()
        return Pooler(pooling.modes, list(map(_layer, modules)), pooling.kept_width, unpooled).eval()

    def forward(self, states: Tensor, mask: Tensor, unpooled: int | Tensor | None = None) -> Tensor:
        """A vector for each row, from the positions in its `mask`."""
        return self.packed(states, mask[:, None] > 0, unpooled)[:, 0]

    def packed(self, states: Tensor, members: Tensor, unpooled: int | Tensor | None = None) -> Tensor:
        """[rows, texts, width], for rows that hold several texts. `members` is [rows, texts, length]."""
        with torch.autocast(states.device.type, enabled=False):
            states = states.to(torch.promote_types(states.dtype, torch.float32))
            places = members.to(states.dtype).cumsum(2)  # in each text, from 1
            members = members & (places > (self.unpooled if unpooled is None else unpooled))
            pooled = torch.cat([_pooled(states, members, places, mode) for mode in self.modes], -1)
            return self.layers(pooled)[..., : self.width]


def embed(body: Any, features: Sequence[Any], pad: Pad, pool: Pool | None = None) -> Tensor:
    """[features, width], on the body's device. Without `pool`, each feature's vector is the mean of its states."""
    pool, vectors, order = pool or Pooler(), [], []
    with torch.no_grad():
        for batch, inputs in batches_of(features, pad, body.device):
            vectors.append(pool(body(**inputs).last_hidden_state, inputs["attention_mask"]))
            order += batch
    return torch.cat(vectors)[torch.tensor(order).argsort()]


def batches_of(features: Sequence[Any], pad: Pad, device: torch.device) -> Iterator[tuple[list[int], Any]]:
    """Features of like length: their places, and a network's inputs for them."""
    for batch in by_length([len(feature.ids) for feature in features], None, BATCH_TOKENS[device.type]):
        yield batch, moved(pad([features[at] for at in batch]), device)


def _pooled(states: Tensor, members: Tensor, places: Tensor, mode: str) -> Tensor:
    if mode == "max":
        others = ~members[..., None] & members.any(2)[..., None, None]  # a text without tokens must stay finite
        return states[:, None].masked_fill(others, -torch.inf).amax(2)
    weights = members.to(states.dtype)
    if mode == "cls":
        weights = weights * (weights.cumsum(2) == 1)
    elif mode == "lasttoken":
        weights = weights * (weights.cumsum(2) == weights.sum(2, keepdim=True))
    elif mode == "weightedmean":
        weights = weights * places
    total = weights.sum(2, keepdim=True).clamp(min=1)
    return weights @ states / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Dense(nn.Module):
    """Its parameters have the library's names."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        sizes, name = (config["in_features"], config["out_features"]), config.get("activation_function", "torch.Tanh")
        activation = getattr(nn, name.rpartition(".")[2], None)
        if not (name.startswith("torch.") and (activation is nn.Identity or ".activation" in str(activation))):
            raise _unknown(name)
        self.linear, self.activation_function = nn.Linear(*sizes, bias=config.get("bias", True)), activation()  # type: ignore[misc]
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        projected = self.activation_function(self.linear(vectors))
        return projected + self.residual(vectors) if self.residual else projected


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors, dim=-1)


def _layer(module: Module) -> nn.Module:
    kind, config, weights = module
    names = {config.get(f"module_{end}_name") or "sentence_embedding" for end in ("input", "output")}
    if kind not in ("Normalize", "Dense", "LayerNorm") or names != {"sentence_embedding"}:
        raise _unknown(kind)
    if kind == "Normalize":
        return Normalize()
    try:
        with torch.random.fork_rng([]):  # a new layer draws random weights, which must not change a run's draws
            layer = Dense(config) if kind == "Dense" else nn.LayerNorm(config["dimension"])
        layer.load_state_dict({name.removeprefix("norm."): value for name, value in load(weights or b"").items()})
    except (KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"The model's {kind} module is damaged ({first_line(error)}). Copy it again.") from error
    return layer


def _unknown(part: str) -> InputError:
    return InputError(f"The model makes its vectors with {part}, which only sentence-transformers can compute.")
