"""`multicourse ingredients`: branch one checkpoint into runs that differ in their self-correction losses.

Any number of jobs may run the same command. Each takes the next ingredient whose lock is free.
"""

import gc
import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from multicourse.console import duration, is_main_process, say, warn
from multicourse.errors import InputError
from multicourse.models.loading import set_dropout
from multicourse.models.packed import longest_input
from multicourse.pretrain.branch import Branch, corpus_of_run
from multicourse.pretrain.corpus.store import Corpus
from multicourse.pretrain.export import pretraining_run
from multicourse.pretrain.model.blueprint import Blueprint
from multicourse.pretrain.model.networks import Networks
from multicourse.pretrain.report import conclude_ingredients
from multicourse.pretrain.settings import PretrainSettings
from multicourse.pretrain.single_run import LESS_MEMORY, SingleRun, require_same_settings
from multicourse.pretrain.stage import Pretraining, compiles
from multicourse.pretrain.tools import ingredient_store as pantry
from multicourse.pretrain.tools.ingredient_settings import INGREDIENTS, chosen, recipe
from multicourse.pretrain.tools.settings import IngredientsSettings
from multicourse.runs.folder import CONFIG, BusyError, RunFolder, claim_run_folder, protect_inputs
from multicourse.train.cluster import Cluster, join_cluster
from multicourse.train.dry_run import dry_run
from multicourse.train.hardware import explaining_memory_errors
from multicourse.train.layout import Layout
from multicourse.train.loop import DivergedError
from multicourse.train.snapshot import load_weights


def train_ingredients(settings: IngredientsSettings) -> dict[str, Any]:
    """Train the ingredients that are neither finished nor another job's. Under a launcher, every rank calls it."""
    deadline = time.monotonic() + 60 * (settings.max_minutes or math.inf)
    protect_inputs(settings, settings.from_)
    names, (run, asked) = chosen(settings.only), pretraining_run(settings.from_, settings.step)
    parent = PretrainSettings.load(run.path / CONFIG)
    trials = [recipe(name, settings, parent, 1) for name in names]  # each is checked before any starts
    layout, blueprint = Layout.plan(trials[0]), _blueprint(run, settings)
    if settings.compile:
        compiles(trials[0], layout)  # a refusal must come before any folder is made

    def open_corpus() -> Corpus:
        return corpus_of_run(trials[0], blueprint.tokenizer, None if settings.corpus else run)

    with explaining_memory_errors(LESS_MEMORY):
        if settings.dry_run:
            branch = Branch(run, run.sound_step(asked), run.path.name)
            costliest = recipe(max(names, key=lambda name: len(INGREDIENTS[name])), settings, parent, branch.step)
            return _rehearse(costliest, blueprint, open_corpus(), branch, len(names))

        with claim_run_folder(settings, pantry.STAGE, wait=True) as folder:
            corpus = open_corpus()
            joined = pantry.join(folder, settings, run, asked, corpus) if is_main_process() else None
        with join_cluster(even_alone=layout.deepspeed is not None) as cluster:
            shared = cluster.on_main(lambda: joined)
            assert shared
            job = Job(shared, blueprint, corpus, cluster, deadline)
            for name in names:
                if not job.is_stopping:
                    job.take(recipe(name, settings, parent, shared.branch.step).replace(out=shared.path / name))
            summary = cluster.on_main(lambda: shared.sum_up(settings))
    if job.diverged:
        raise DivergedError(f"{', '.join(job.diverged)} diverged. Start all again with a lower --lr and --overwrite.")
    conclude_ingredients(summary)
    return summary


@dataclass
class Job:
    shared: pantry.IngredientStore
    blueprint: Blueprint
    corpus: Corpus
    cluster: Cluster
    deadline: float
    is_stopping: bool = False
    diverged: list[str] = field(default_factory=list)

    def take(self, own: PretrainSettings) -> None:
        """Train one ingredient, unless it is finished or another job's."""
        with ExitStack() as stack:

            def claim() -> RunFolder:
                folder = stack.enter_context(claim_run_folder(own, "pretrain"))
                self.shared.require_unchanged()
                require_same_settings(folder, own)
                return folder

            try:
                folder = self.cluster.on_main(claim)
            except BusyError:
                say(f"Another job is training {own.out}.")
                return
            if not folder.summary:
                self._train(own, folder)
        gc.collect()  # the device needs room for the next

    def _train(self, own: PretrainSettings, folder: RunFolder) -> None:
        branch = self.shared.branch
        say(f"\n{folder.path.name}, from step {branch.step:,} of {branch.name}:")
        run = SingleRun(own, self.corpus, folder, branch)
        try:
            run.train(Networks(self.blueprint), self.deadline)
        except DivergedError:  # or every job would stop here, and none reach the others
            warn(f"{folder.path.name} diverged.")
            self.diverged.append(folder.path.name)
        self.is_stopping = run.interrupted


def _blueprint(run: RunFolder, settings: IngredientsSettings) -> Blueprint:
    blueprint = Blueprint.load(run.path)
    for config in (blueprint.encoder, blueprint.generator):
        if (settings.seq_len or 0) > longest_input(config):
            raise InputError(
                f"--seq-len {settings.seq_len} is more than the parent's {longest_input(config)} positions."
            )
        if settings.dropout is not None:
            set_dropout(config, settings.dropout)
    return blueprint


def _rehearse(
    own: PretrainSettings, blueprint: Blueprint, corpus: Corpus, branch: Branch, count: int
) -> dict[str, Any]:
    networks, layout = Networks(blueprint), Layout.plan(own)
    load_weights(networks, branch.run.checkpoints.weights(branch.step))  # they decide how much there is to correct
    with join_cluster(even_alone=layout.deepspeed is not None) as cluster:
        stage = Pretraining(networks, corpus.sources, own, compile=compiles(own, layout))
        timed = dry_run(stage, own, cluster, layout)
    seconds = count * timed["expected_seconds"]
    say(f"That is for one of the costlier ingredients. Expect up to {duration(seconds)} for the {count}.")
    return timed | {"runs": count, "expected_seconds": seconds}
