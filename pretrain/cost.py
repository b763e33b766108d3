"""What a step costs, counted from the networks' shapes: its arithmetic, and the activations that it keeps."""

from dataclasses import dataclass, replace
from typing import Any

from multicourse.courses.curriculum import AUXILIARY_LOSSES, Curriculum, correction_name
from multicourse.models.kernels import LONG_ROW
from multicourse.models.layers import count_neurons
from multicourse.pretrain.model.blueprint import Blueprint
from multicourse.pretrain.settings import PretrainSettings

# A full notebook: the shares of tampered and of original tokens that the discriminator flags.
CAUGHT, ACCUSED = 0.5, 0.02


@dataclass(frozen=True)
class Pass:
    """One course's rows through one network."""

    config: Any
    rows: float  # for each sequence of the batch
    output_share: float = 1  # the share of positions whose last states are needed
    is_generator: bool = False
    learns: bool = True  # it has a backward pass
    is_correction: bool = False
    vocabulary_share: float = 0  # the share of positions that have vocabulary logits
    detection_heads: int = 1

    @property
    def is_gated(self) -> bool:
        return self.config.model_type == "modernbert"

    @property
    def feed_forward(self) -> int:
        return count_neurons(self.config)

    def operations(self, length: int) -> float:
        """Operations a token. A multiply-add counts as two, and a backward pass as two forward ones."""
        width, table = self.config.hidden_size, getattr(self.config, "embedding_size", self.config.hidden_size)
        attention = 3 * width**2 + 2 * length * width
        after_attention = width**2 + (3 if self.is_gated else 2) * width * self.feed_forward
        vocabulary = table * (width + self.config.vocab_size)
        detection = self.detection_heads * width * (width + 1)
        heads = self.vocabulary_share * vocabulary + (0 if self.is_generator else self.output_share * detection)
        skipped = (1 - self.output_share) * after_attention  # in the last layer
        layers = self.config.num_hidden_layers * (attention + after_attention) - skipped
        projection = table * width if table != width else 0
        return 2 * (projection + layers + heads) * (3 if self.learns else 1)

    def kept_by_layer(self, length: int, *, on_gpu: bool) -> int:
        """The numbers that a layer keeps of each token for the backward pass."""
        width = self.config.hidden_size
        usual = 10 * width + 4 * self.feed_forward if self.is_gated else 8 * width + 2 * self.feed_forward
        if on_gpu:  # no attention weights, but its dropout masks, and its norms' inputs in fp32
            return usual + 3 * width
        return usual + (self.config.num_attention_heads * length if length <= LONG_ROW else 0)

    def activations(self, settings: PretrainSettings, *, on_gpu: bool) -> float:
        config, length, layer = self.config, settings.seq_len, self.kept_by_layer(settings.seq_len, on_gpu=on_gpu)
        total = 6 * config.hidden_size  # in the embeddings and the head
        if settings.recompute_activations:
            total += config.num_hidden_layers * config.hidden_size + layer
        else:
            total += config.num_hidden_layers * layer
        if on_gpu or settings.recompute_activations or length > LONG_ROW:  # the mask; MPNet has one for each head
            total += length * (config.num_attention_heads if config.model_type == "mpnet" else 1)
        return total + 2 * self.vocabulary_share * config.vocab_size  # the logits and their gradient


def passes(blueprint: Blueprint, settings: PretrainSettings) -> list[Pass]:
    """The passes of one step, assuming that every row has something to correct."""
    curriculum = Curriculum.from_settings(settings, frozen_generator=settings.freeze_generator)
    if curriculum.smooths_sentences:
        return [Pass(blueprint.encoder, 1, detection_heads=0)]
    found, weights = [], curriculum.weights
    auxiliary = [AUXILIARY_LOSSES[name] for name in curriculum.auxiliary if name in weights]
    blended = [course for course in curriculum.courses if settings.schedule == "mixed" and course.rate_setting]
    sharing = curriculum.courses if settings.schedule == "split" else blended  # the courses that have one text
    for course in curriculum.courses:
        rows = 1 / len(sharing) if course in sharing else 1
        rate = getattr(settings, course.rate_setting or "mask_rate")
        if course.rate_setting == "insert_rate":  # inserted tokens lengthen the text
            rate /= 1 + rate
        learns = bool(weights.get(course.generator_loss or "")) or (rows < 1 and curriculum.trains_generator)
        read = rate if course.detects or not auxiliary else 1  # the share of its last states
        if blueprint.teacher:
            found.append(Pass(blueprint.teacher, rows, learns=False, detection_heads=0))
        if curriculum.predicts_tokens:
            found.append(Pass(blueprint.generator, rows, read, is_generator=True, learns=learns, vocabulary_share=rate))
        if course.detects or not curriculum.predicts_tokens:
            with_logits = sum(loss.vocabulary_share(course, rate, course in blended) for loss in auxiliary)
            heads = course.detects + sum(loss.detection_heads for loss in auxiliary)
            found.append(Pass(blueprint.encoder, rows, vocabulary_share=with_logits, detection_heads=heads))

        for is_generator in (True, False):
            corrected = [peer for peer in curriculum.courses if _correction(peer, is_generator) in weights]
            if course not in corrected:
                continue
            # Mixed courses that are corrected share a second pass of every row.
            retried = 1 / sum(peer in blended for peer in corrected) if course in blended else rows
            tampered, retried = rate * rows / retried, retried * settings.correction_share
            if is_generator:
                caught = tampered * CAUGHT
                second = Pass(blueprint.generator, retried, caught, is_generator=True, vocabulary_share=caught)
            else:
                second = Pass(blueprint.encoder, retried, tampered * (1 - CAUGHT) + (1 - tampered) * ACCUSED)
            found.append(replace(second, is_correction=True))
    return found


def _correction(course: Any, is_generator: bool) -> str:
    return correction_name(course.generator_loss if is_generator else course.name)


def operations_per_token(blueprint: Blueprint, settings: PretrainSettings) -> float:
    """Useful work alone: neither recomputation, nor logits or last states that no loss reads."""
    return sum(each.rows * each.operations(settings.seq_len) for each in passes(blueprint, settings))


def activations_per_token(blueprint: Blueprint, settings: PretrainSettings, *, on_gpu: bool) -> float:
    """The numbers that are held between the forward and the backward pass. Our own CPU kernels keep fewer."""
    learning = [each for each in passes(blueprint, settings) if each.learns]
    return sum(each.rows * each.activations(settings, on_gpu=on_gpu) for each in learning)
