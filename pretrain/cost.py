"""What a step costs, counted from the networks' shapes: its arithmetic, and the activations that it keeps."""

from dataclasses import dataclass
from typing import Any

from multicourse.courses.curriculum import AUXILIARY_LOSSES, Curriculum, correction_name
from multicourse.models.kernels import LONG_ROW
from multicourse.pretrain.model.blueprint import Blueprint
from multicourse.pretrain.settings import PretrainSettings

# A full notebook: the shares of tampered and of original tokens that the discriminator flags.
CAUGHT, ACCUSED = 0.5, 0.02


@dataclass(frozen=True)
class Pass:
    """One course's rows through one network."""

    config: Any
    is_generator: bool
    learns: bool  # it has a backward pass
    read: float  # the share of positions whose last states are needed
    rows: float  # for each sequence of the batch
    is_correction: bool = False  # of self-correction
    names_tokens: float = 0  # the share of positions at which an encoder has vocabulary logits
    detection_heads: int = 1

    @property
    def is_gated(self) -> bool:
        return self.config.model_type == "modernbert"

    @property
    def feed_forward(self) -> int:
        return getattr(self.config, "intermediate_size", None) or self.config.hidden_dim

    def operations(self, length: int) -> float:
        """For each token: two for a multiply-add of a matrix product, and twice as many again for its gradients."""
        width, table = self.config.hidden_size, getattr(self.config, "embedding_size", self.config.hidden_size)
        attention = 3 * width**2 + 2 * length * width
        after_attention = width**2 + (3 if self.is_gated else 2) * width * self.feed_forward
        words = table * (width + self.config.vocab_size)
        verdicts = self.detection_heads * width * (width + 1)
        heads = self.read * (words if self.is_generator else verdicts) + self.names_tokens * words
        layers = self.config.num_hidden_layers * (attention + after_attention) - (1 - self.read) * after_attention
        return 2 * (table * width * (table != width) + layers + heads) * (3 if self.learns else 1)

    def kept_by_layer(self, length: int, *, on_gpu: bool) -> int:
        """The numbers that a layer keeps of each token for the backward pass."""
        width = self.config.hidden_size
        usual = 10 * width + 4 * self.feed_forward if self.is_gated else 8 * width + 2 * self.feed_forward
        if on_gpu:  # no attention weights, but its dropout masks, and its norms' inputs in fp32
            return usual + 3 * width
        return usual + self.config.num_attention_heads * length * (length <= LONG_ROW)

    def activations(self, settings: PretrainSettings, *, on_gpu: bool) -> float:
        config, length, layer = self.config, settings.seq_len, self.kept_by_layer(settings.seq_len, on_gpu=on_gpu)
        total = 6 * config.hidden_size  # in the embeddings and the head
        if settings.recompute_activations:
            total += config.num_hidden_layers * config.hidden_size + layer
        else:
            total += config.num_hidden_layers * layer
        if on_gpu or settings.recompute_activations or length > LONG_ROW:  # the mask; MPNet has one for each head
            total += length * (config.num_attention_heads if config.model_type == "mpnet" else 1)
        with_logits = self.read if self.is_generator else self.names_tokens
        return total + 2 * with_logits * config.vocab_size  # and their gradient


def passes(blueprint: Blueprint, settings: PretrainSettings) -> list[Pass]:
    """Of a step in which every row has something to correct."""
    curriculum = Curriculum.from_settings(settings, frozen_generator=settings.freeze_generator)
    found, weights = [], curriculum.weights
    auxiliary = [AUXILIARY_LOSSES[name] for name in curriculum.auxiliary if name in weights]
    blended = [course for course in curriculum.courses if settings.schedule == "mixed" and course.rate_setting]
    sharing = curriculum.courses if settings.schedule == "split" else blended  # the courses that have one text
    for course in curriculum.courses:
        rows = 1 / len(sharing) if course in sharing else 1
        rate = getattr(settings, course.rate_setting or "mask_rate")
        rate /= 1 + rate if course.rate_setting == "insert_rate" else 1
        learns = bool(weights.get(course.generator_loss or "")) or (rows < 1 and curriculum.trains_generator)
        found.append(Pass(blueprint.generator, True, learns, rate, rows))
        if course.detects:
            named = sum(loss.vocabulary_share(course, rate, course in blended) for loss in auxiliary)
            heads = 1 + sum(loss.detection_heads for loss in auxiliary)
            found.append(Pass(blueprint.encoder, False, True, 1, rows, names_tokens=named, detection_heads=heads))
        for loss, is_generator in ((course.generator_loss, True), (course.name, False)):
            if correction_name(loss) in weights:
                # Mixed courses that are corrected share a second pass of every row.
                peers = sum(
                    correction_name(peer.generator_loss if is_generator else peer.name) in weights for peer in blended
                )
                retried, own_rate = (1 / peers, rate * rows * peers) if course in blended else (rows, rate)
                read = own_rate * CAUGHT if is_generator else own_rate * (1 - CAUGHT) + (1 - own_rate) * ACCUSED
                config = blueprint.generator if is_generator else blueprint.encoder
                found.append(Pass(config, is_generator, True, read, retried * settings.correction_share, True))
    return found


def operations_per_token(blueprint: Blueprint, settings: PretrainSettings) -> float:
    """Useful work alone: neither recomputation, nor logits or last states that no loss reads."""
    return sum(own.rows * own.operations(settings.seq_len) for own in passes(blueprint, settings))


def activations_per_token(blueprint: Blueprint, settings: PretrainSettings, *, on_gpu: bool) -> float:
    """The numbers that are held between the forward and the backward pass."""
    return sum(own.rows * own.activations(settings, on_gpu=on_gpu) for own in passes(blueprint, settings) if own.learns)
