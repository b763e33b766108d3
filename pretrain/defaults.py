"""Deriving the settings that nothing states. Here are the rules for a continued encoder, and sizes.py has the rest."""

import math
from typing import Any, NamedTuple

import numpy as np

from multicourse.console import say
from multicourse.courses.curriculum import Curriculum
from multicourse.courses.mlm import MaskedLanguageModelling
from multicourse.courses.neighbours import NeighbourSmoothing
from multicourse.courses.spans import Spans
from multicourse.errors import InputError
from multicourse.models.layers import count_neurons
from multicourse.models.loading import load_config
from multicourse.models.packed import longest_input
from multicourse.models.pooling import Pooling
from multicourse.pretrain.corpus.packing import SPECIALS
from multicourse.pretrain.corpus.prepare import with_vocabulary
from multicourse.pretrain.corpus.sources import find_sources, prepared_folders
from multicourse.pretrain.corpus.store import Corpus
from multicourse.pretrain.model.heads import trained_heads
from multicourse.pretrain.settings import PretrainSettings
from multicourse.pretrain.sizes import Speed, size_run
from multicourse.pretrain.start import StartModels
from multicourse.pretrain.teacher import count_weights

LENGTHS, FITTING_SHARE = (128, 256, 512), 0.9  # the first that so many of the documents fit into
DOCUMENTS_SEEN = 100_000  # of each source
TOKENS_A_STEP, MASKED_TOKENS_A_STEP = 1024, 4096  # masked language modelling learns from few of them
NARROW_WIDTH, NARROW_LR = 128, 1e-3  # the learning rate falls with the width to the power 1.5
PASSES, SMOOTHING_PASSES, FEWEST_STEPS = 20, 2, 20  # passes over the corpus, if it is small
MOST_TOKENS = 1_500_000
MOST_OPERATIONS = 1e14  # if these allow masked language modelling more tokens. Two cores take under half an hour
STUDENTS_LAYERS, STUDENTS_NEURONS = 2 / 5, 1 / 2  # of the teacher's. That leaves about a third of its arithmetic
STUDENTS_TOKENS, MULTILINGUAL = 14_000, 100_000  # sizes of vocabulary
STUDENTS_LENGTH, STUDENTS_LR_BY_WIDTH = 64, 0.115  # the learning rate is this over the width
DETECTION_OPTIONS = (
    *("schedule", "discriminator_weight", "swap_rate", "insert_rate", "swap_label"),
    *("generator_layers", "temperature", "sharing", "shared_head"),
)


class Resolved(NamedTuple):
    settings: PretrainSettings
    start: StartModels
    corpus: Corpus
    teacher_weights: int  # before its vocabulary was trimmed


def resolve(settings: PretrainSettings, device: str, speed: Speed) -> Resolved:
    """The complete settings of a new run, with the models and the corpus that were read to derive them."""
    unstated = settings.unresolved

    # These decide how the models and the corpus are loaded.
    if settings.teacher:
        settings = settings.with_defaults(**_students_cut(settings))
    if "courses" in unstated:
        settings = settings.with_defaults(courses=_own_courses(settings))
    settings = with_vocabulary(settings, lambda: device)

    start = StartModels.load(settings)
    teacher_weights = count_weights(start.teacher) if start.teacher else 0
    start, corpus = start.with_corpus(settings)

    # The rest follow from what was loaded and, for a new encoder or a student's length, from the devices' speed.
    if settings.teacher:
        config = start.encoder.config
        settings = settings.with_defaults(
            lr=float(f"{min(STUDENTS_LR_BY_WIDTH / config.hidden_size, NARROW_LR):.1e}"),
            seq_len=min(STUDENTS_LENGTH, longest_input(config)),
            batch_size=TOKENS_A_STEP // STUDENTS_LENGTH,
        )
        is_timed = "train_minutes" in unstated
    elif settings.init_from:
        settings, is_timed = _size_continuation(settings, start, corpus), False
    else:
        is_timed = bool(unstated and (settings.train_minutes or not corpus.is_demo))
    if is_timed:
        sized = size_run(settings, start, corpus.tokenizer, corpus.size, device, speed)
        say(sized.describe(unstated))
        settings = sized.settings
    return Resolved(settings, start, corpus, teacher_weights)


def _students_cut(settings: PretrainSettings) -> dict[str, int]:
    config, is_raw = load_config(str(settings.teacher)), not prepared_folders(find_sources(settings))
    return {
        "keep_layers": math.ceil(STUDENTS_LAYERS * config.num_hidden_layers),
        "keep_neurons": math.ceil(STUDENTS_NEURONS * count_neurons(config)),
        "keep_tokens": STUDENTS_TOKENS if is_raw and config.vocab_size > MULTILINGUAL else config.vocab_size,
    }


def _own_courses(settings: PretrainSettings) -> list[str]:
    """An encoder goes on with the kind of training that made it. One that is cut is no longer a sentence encoder."""
    source = str(settings.init_from)
    if settings.generator or settings.freeze_generator or trained_heads(source):
        return settings.courses
    own = NeighbourSmoothing if Pooling.read(source) and not settings.keep_layers else MaskedLanguageModelling
    course = (Spans if settings.teacher else own).name
    if option := settings.first_changed(*DETECTION_OPTIONS, *([] if settings.teacher else ["auxiliary_losses"])):
        raise InputError(
            f"{option} is for the detection courses, and {source} is continued with --courses {course}. "
            "Leave it out, or add --courses rtd,std,itd."
        )
    return [course]


def _size_continuation(settings: PretrainSettings, start: StartModels, corpus: Corpus) -> PretrainSettings:
    """Each value follows from those before it, whether they were given or not."""
    config, curriculum = start.encoder.config, Curriculum.from_settings(settings)
    if curriculum.has_one_network:
        lr = NARROW_LR * min(NARROW_WIDTH / config.hidden_size, 1) ** 1.5
        settings = settings.with_defaults(lr=float(f"{lr:.1e}"))
    limits = [longest_input(model.config) for model in (start.encoder, start.generator)]
    settings = settings.with_defaults(seq_len=min(_length(corpus), *limits))
    tokens = MASKED_TOKENS_A_STEP if curriculum.is_masked_only else TOKENS_A_STEP
    settings = settings.with_defaults(batch_size=max(tokens // settings.seq_len, 1))
    if settings.train_minutes:
        return settings
    steps = _tokens(corpus, config, curriculum) / (settings.batch_size * settings.seq_len)
    return settings.with_defaults(steps=max(int(float(f"{steps:.1e}")), FEWEST_STEPS))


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
