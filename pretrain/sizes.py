"""The shape and the batch that suit --train-minutes, for a new encoder whose user left them open."""

import math
from typing import Any, NamedTuple

from multicourse.pretrain.cost import operations_per_token
from multicourse.pretrain.settings import PretrainSettings
from multicourse.pretrain.start import StartModels, blueprint_of


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    seq_len: int
    fewest_tokens: float = 0  # to read in the time. With fewer, the size before it does as well
    smallest_corpus: float = 0  # about a token for each weight of its layers
    weight_decay: float = 0.5  # times the learning rate and the steps, it comes to about 3


SIZES = (
    Size(3, 64, 2, 64),
    Size(4, 128, 4, 64, fewest_tokens=1e6, smallest_corpus=5e5),
    Size(4, 256, 4, 64, fewest_tokens=5e6, smallest_corpus=2e6),
    Size(6, 256, 4, 128, fewest_tokens=2e7, smallest_corpus=4e6, weight_decay=0.3),
    # These are not measured. Each reads at least 20 tokens for each weight of its layers.
    Size(8, 384, 6, 128, fewest_tokens=2e8, smallest_corpus=1e7, weight_decay=0.2),
    Size(12, 512, 8, 256, fewest_tokens=1e9, smallest_corpus=3e7, weight_decay=0.1),
    Size(22, 768, 12, 512, fewest_tokens=5e9, smallest_corpus=1e8, weight_decay=0.1),
)
SMALLEST_BATCH = 16
WORD_VECTOR_LR_SCALE = 0.4


def fitted_to_time(
    settings: PretrainSettings, start: StartModels, tokenizer: Any, corpus_tokens: float, speed: float
) -> PretrainSettings:
    """`speed` is the operations a second of all devices together."""

    def tokens_read(candidate: PretrainSettings) -> float:
        operations = 60 * (settings.train_minutes or 0) * speed
        return operations / operations_per_token(blueprint_of(candidate, start, tokenizer), candidate)

    if "width" in settings.left_open:
        shaped = {size: _shaped(settings, size) for size in SIZES if corpus_tokens >= size.smallest_corpus}
        settings = [each for size, each in shaped.items() if tokens_read(each) >= size.fewest_tokens][-1]
    if "batch_size" in settings.left_open:
        sequences = tokens_read(settings) ** 0.5 / settings.seq_len  # as many steps as a step has tokens
        settings = settings.replace(batch_size=2 ** round(math.log2(max(sequences, SMALLEST_BATCH))))
    return settings


def _shaped(settings: PretrainSettings, size: Size) -> PretrainSettings:
    values = size._asdict() | {"sharing": "disentangled"}
    if settings.start_at_word_vectors:
        values["embedding_lr_scale"] = WORD_VECTOR_LR_SCALE
    return settings.replace(**{name: values[name] for name in settings.left_open if name in values})
