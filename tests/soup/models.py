"""Toy members for soups."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from multicourse import SoupSettings, make_soup
from multicourse.models.loading import MEAN_POOLED

WEIGHTS = "model.safetensors"


def soup(*models, **options):
    return make_soup(SoupSettings(models=list(models), **options))


def tensors(folder, name=WEIGHTS):
    return {key: tensor.clone() for key, tensor in load_file(folder / name).items()}


def rewritten(folder, change):
    """Replace a model's tensors with what `change` makes of them."""
    save_file(change(tensors(folder)), folder / WEIGHTS, metadata={"format": "pt"})
    return folder


def sibling(model, folder, seed, noise=0.02):
    """A copy with its weights nudged, as training would leave it."""
    generator = torch.Generator().manual_seed(seed)
    is_pooled = MEAN_POOLED in (model / "config.json").read_text()
    untrained = ("layer.1.", "pooler.") if is_pooled else ()  # what the export adds to a toy of one layer

    def nudged(state):
        return state | {
            name: tensor + noise * torch.randn(tensor.shape, generator=generator)
            for name, tensor in sorted(state.items())
            if not any(part in name for part in untrained)
        }

    return rewritten(shutil.copytree(model, folder), nudged)


def plain_mean(states, weights):
    return {
        name: sum(weight * state[name].double() for weight, state in zip(weights, states, strict=True)) / sum(weights)
        for name in states[0]
    }


def assert_mean(found, states, weights):
    doubled = {name: tensor.double() for name, tensor in found.items()}
    torch.testing.assert_close(doubled, plain_mean(states, weights), rtol=1e-6, atol=1e-7)
