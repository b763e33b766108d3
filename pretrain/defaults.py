"""What a run with --init-from takes from the model and the corpus, for the settings that nothing states."""

from typing import Any

import numpy as np

from multicourse.courses.curriculum import Curriculum
from multicourse.courses.mlm import MaskedLanguageModelling
from multicourse.courses.neighbours import NeighbourSmoothing
from multicourse.errors import InputError
from multicourse.models.loading import load_config
from multicourse.models.packed import longest_input
from multicourse.models.pooling import Pooling
from multicourse.pretrain.corpus.packing import SPECIALS
from multicourse.pretrain.corpus.sources import find_sources, prepared_folders
from multicourse.pretrain.corpus.store import Corpus
from multicourse.pretrain.model.heads import trained_heads
from multicourse.pretrain.settings import PretrainSettings
from multicourse.pretrain.start import StartModels

LENGTHS, FITTING_SHARE = (128, 256, 512), 0.9  # the first that so many of the documents fit into
DOCUMENTS_SEEN = 100_000  # of each source
TOKENS_A_STEP, MASKED_TOKENS_A_STEP = 1024, 4096  # masked language modelling learns from few of them
NARROW_WIDTH, NARROW_LR = 128, 1e-3  # the learning rate falls with the width to the power 1.5
PASSES, SMOOTHING_PASSES, FEWEST_STEPS = 20, 2, 20  # passes over the corpus, if it is small
MOST_TOKENS = 1_500_000
MOST_OPERATIONS = 1e14  # if these allow masked language modelling more tokens. Two cores take under half an hour
STUDENTS_DEPTH, STUDENTS_TOKENS, MULTILINGUAL = 1 / 4, 16_000, 100_000  # the last is a size of vocabulary
STUDENTS_TRAINING: dict[str, Any] = {"lr": 5e-4, "seq_len": 64, "batch_size": 16}
DETECTION_OPTIONS = (
    *("schedule", "discriminator_weight", "swap_rate", "insert_rate", "swap_label"),
    *("generator_layers", "temperature", "sharing", "shared_head"),
)


def with_cut(settings: PretrainSettings) -> PretrainSettings:
    """A teacher's student."""
    if not settings.teacher:
        return settings
    config, is_raw = load_config(settings.teacher), not prepared_folders(find_sources(settings))
    values = {
        "keep_layers": max(round(STUDENTS_DEPTH * config.num_hidden_layers), 1),
        "keep_tokens": STUDENTS_TOKENS if is_raw and config.vocab_size > MULTILINGUAL else config.vocab_size,
    }
    return settings.filled(values)


def with_objective(settings: PretrainSettings) -> PretrainSettings:
    """An encoder goes on with the kind of training that made it. One that is cut is no longer a sentence encoder."""
    source = str(settings.init_from)
    if "courses" not in settings.unresolved or settings.generator or settings.freeze_generator or trained_heads(source):
        return settings
    course = (NeighbourSmoothing if Pooling.read(source) and not settings.keep_layers else MaskedLanguageModelling).name
    if option := settings.first_changed(*DETECTION_OPTIONS, *([] if settings.teacher else ["auxiliary_losses"])):
        raise InputError(
            f"{option} is for the detection courses, and {source} is continued with --courses {course}. "
            "Leave it out, or add --courses rtd,std,itd."
        )
    return settings.replace(courses=[course])


def with_sizes(settings: PretrainSettings, start: StartModels, corpus: Corpus) -> PretrainSettings:
    """Each value follows from those before it, whether they were given or not."""
    config, curriculum = start.encoder.config, Curriculum.from_settings(settings)
    if settings.teacher:  # its length is sized as a new encoder's is
        values = STUDENTS_TRAINING | {"seq_len": min(STUDENTS_TRAINING["seq_len"], longest_input(config))}
        values |= {"courses": settings.courses}
        return settings.filled(values)
    if "lr" in settings.unresolved and curriculum.has_one_network:
        settings = settings.replace(lr=float(f"{NARROW_LR * min(NARROW_WIDTH / config.hidden_size, 1) ** 1.5:.1e}"))
    if "seq_len" in settings.unresolved:
        limits = [longest_input(model.config) for model in (start.encoder, start.generator)]
        settings = settings.replace(seq_len=min(_length(corpus), *limits))
    if "batch_size" in settings.unresolved:
        tokens = MASKED_TOKENS_A_STEP if curriculum.is_masked_only else TOKENS_A_STEP
        settings = settings.replace(batch_size=max(tokens // settings.seq_len, 1))
    if "steps" in settings.unresolved:
        steps = _tokens(corpus, config, curriculum) / (settings.batch_size * settings.seq_len)
        settings = settings.replace(steps=max(int(float(f"{steps:.1e}")), FEWEST_STEPS))
    return settings.completed()


def _length(corpus: Corpus) -> int:
    sizes = np.concatenate([np.diff(source.train.ends[:DOCUMENTS_SEEN], prepend=0) for source in corpus.sources])
    usual = np.quantile(sizes, FITTING_SHARE) + SPECIALS
    return next((length for length in LENGTHS if usual <= length), LENGTHS[-1])


def _tokens(corpus: Corpus, config: Any, curriculum: Curriculum) -> float:
    size = sum(len(source.train.tokens) + SPECIALS * len(source.train) for source in corpus.sources)
    # Roughly: six operations for each weight that a token meets.
    operations = (
        6 * config.hidden_size * (12 * config.num_hidden_layers * config.hidden_size + 0.15 * config.vocab_size)
    )
    most = max(MOST_TOKENS, MOST_OPERATIONS / operations if curriculum.is_masked_only else 0)
    return min((SMOOTHING_PASSES if curriculum.smooths_sentences else PASSES) * size, most)
