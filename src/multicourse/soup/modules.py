"""A soup of sentence encoders is one too, with their pooling, prompts and limit, and their mean projection."""

from collections.abc import Sequence

from safetensors import SafetensorError
from safetensors.torch import load, save

from multicourse.errors import InputError, first_line
from multicourse.models.folder import token_limit
from multicourse.models.pooling import WEIGHTS, Pooling
from multicourse.models.tokenization import load_tokenizer
from multicourse.soup.members import Model

MERGE_ALIKE = "Merge models that make their vectors in the same way."


def common_modules(models: Sequence[Model], *, body_only: bool) -> list[Pooling]:
    """Each member's modules, or none if no member has any. A cross-encoder's go with its head."""
    found = [(Pooling.read if body_only else Pooling.read_any)(model.folder) for model in models]
    if not all(found):
        pooled = [model for model, own in zip(models, found, strict=True) if own and own.pools]
        if pooled:
            raise InputError(
                f"{pooled[0].title} is a sentence encoder, and {models[found.index(None)].title} is not. {MERGE_ALIKE} "
                "`export --format sentence-transformers` makes one of any encoder."
            )
        return []
    modules = list(filter(None, found))
    first, *others = (
        own.meaning() | {"limit of tokens": token_limit(model.config, load_tokenizer(model.folder), own)}
        for model, own in zip(models, modules, strict=True)
    )
    for model, other in zip(models[1:], others, strict=True):
        if different := [name for name in first if first[name] != other[name]]:
            raise InputError(f"{models[0].title} and {model.title} differ in their {different[0]}. {MERGE_ALIKE}")
    return modules


def merged_modules(modules: Sequence[Pooling], weights: Sequence[float]) -> Pooling:
    files = dict(modules[0].files)
    for name in (name for name in files if name.endswith(WEIGHTS)):
        try:
            tensors = [(load(own.files[name]), weight) for own, weight in zip(modules, weights, strict=True) if weight]
            first = tensors[0][0]
            # Adding the differences leaves a projection that all members share exactly as it is.
            mean = {key: first[key] + sum((own[key] - first[key]) * weight for own, weight in tensors) for key in first}
        except (KeyError, RuntimeError, SafetensorError) as error:
            raise InputError(f"The members' {name} cannot be averaged ({first_line(error)}).") from error
        files[name] = save(mean, {"format": "pt"})
    return Pooling(files)
