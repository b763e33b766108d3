"""`multicourse pretrain`: check everything, then start or resume the run, then export it."""

import math
import time
from typing import Any

from multicourse.console import say, warn
from multicourse.courses.curriculum import Curriculum
from multicourse.errors import InputError
from multicourse.pretrain.corpus.prepare import open_corpus
from multicourse.pretrain.corpus.settings import CorpusSettings
from multicourse.pretrain.corpus.store import Corpus
from multicourse.pretrain.estimates import Devices, estimate_for_gpus, report_memory
from multicourse.pretrain.model import blueprint
from multicourse.pretrain.model.networks import Networks
from multicourse.pretrain.report import announce, conclude
from multicourse.pretrain.settings import PretrainSettings
from multicourse.pretrain.single_run import LESS_MEMORY, SingleRun, require_same_settings
from multicourse.pretrain.stage import Pretraining, compiles
from multicourse.pretrain.start import check_new_run, fresh_start
from multicourse.runs.folder import RunFolder, claim_run_folder, protect_inputs
from multicourse.train.cluster import join_cluster
from multicourse.train.dry_run import dry_run
from multicourse.train.hardware import explaining_memory_errors, local_device
from multicourse.train.layout import Layout


def pretrain_encoder(settings: PretrainSettings) -> dict[str, Any]:
    """Pretrain an encoder, or resume doing so, and return the run's summary. Under a launcher, every rank calls it."""
    deadline = time.monotonic() + 60 * (settings.max_minutes or math.inf)
    curriculum = Curriculum.from_settings(settings, frozen_generator=settings.freeze_generator)
    if settings.gpu:
        return estimate_for_gpus(settings)
    layout = Layout.plan(settings)
    if settings.compile:
        compiles(settings, layout)  # a refusal must come before the corpus is prepared
    protect_inputs(settings, settings.init_from, settings.generator, settings.tokenizer)
    if not (curriculum.trains_generator or settings.generator or settings.init_from):
        warn("None of these losses trains the generator, so its tokens will be easy to detect. Add rtd or std.")

    with explaining_memory_errors(LESS_MEMORY):
        if settings.dry_run:
            return _rehearse(settings, layout)
        with claim_run_folder(settings, "pretrain") as folder:
            require_same_settings(folder, settings)
            if folder.summary:
                # By name, since comparing tokens could mean preparing a whole corpus just to refuse it.
                folder.require_same(settings.model_dump(include=set(CorpusSettings.model_fields)), part="config")
                say(f"The run in {folder.path} is finished, and was left as it is. --overwrite would start it again.")
                return folder.summary
            if folder.has_work and "parent" in folder.record():
                raise InputError(
                    f"{folder.path} is an ingredient. Resume it with its `multicourse ingredients` command."
                )
            if not folder.has_work:
                check_new_run(settings)
            # Everything slow comes before the ranks meet, so that none times out waiting for another.
            corpus, networks = _resumable(settings, folder) if folder.has_work else fresh_start(settings)
            summary = SingleRun(settings, corpus, folder).train(networks, deadline)
    if summary["finished"]:
        conclude(summary, curriculum, corpus)
    else:
        say(f"Saved step {summary['steps']} and stopped. To resume, run the same command with --out {folder.path}")
    return summary


def _rehearse(settings: PretrainSettings, layout: Layout) -> dict[str, Any]:
    corpus, networks = fresh_start(settings)
    # First, in case the steps run out of it.
    memory = report_memory(networks.blueprint, settings, Devices(local_device().type, layout.ranks, layout.precision))
    with join_cluster(even_alone=layout.deepspeed is not None) as cluster:
        stage = Pretraining(networks, corpus.sources, settings, compile=compiles(settings, layout))
        sizes = announce(stage, corpus, layout)
        return sizes | memory | dry_run(stage, settings, cluster, layout)


def _resumable(settings: PretrainSettings, folder: RunFolder) -> tuple[Corpus, Networks]:
    """From the run's own blueprint: training a tokenizer again may give other ids, and --init-from may be gone."""
    saved = blueprint.Blueprint.load(folder.path)
    return open_corpus(settings, tokenizer=saved.tokenizer), Networks(saved)
