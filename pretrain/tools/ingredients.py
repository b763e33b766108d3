"""`multicourse ingredients`: branch one checkpoint into runs that differ in their self-correction losses.

Any number of jobs may run the same command. Each takes the next ingredient whose lock is free.
"""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from multicourse.console import duration, say, warn
from multicourse.errors import InputError, MulticourseError
from multicourse.models.loading import set_dropout
from multicourse.models.packed import longest_input
from multicourse.pretrain.corpus.store import Corpus
from multicourse.pretrain.export import TRAINED_ON, pretraining_run, read_inherited
from multicourse.pretrain.job import PretrainJob, corpus_fingerprints
from multicourse.pretrain.model.blueprint import FOLDER as BLUEPRINT
from multicourse.pretrain.model.blueprint import Blueprint
from multicourse.pretrain.model.networks import Networks
from multicourse.pretrain.report import conclude_ingredients
from multicourse.pretrain.settings import PretrainSettings
from multicourse.pretrain.tools.branch import Branch, corpus_of_run
from multicourse.pretrain.tools.ingredient_settings import INGREDIENTS, chosen_ingredients, ingredient_settings
from multicourse.pretrain.tools.settings import IngredientsSettings
from multicourse.runs.driver import Job, Plan, Run, can_resume, execute
from multicourse.runs.folder import CONFIG, BusyError, RunFolder, Summary, claim_run_folder, is_run
from multicourse.runs.training import Training
from multicourse.train.loop import DivergedError

PARENT = "parent"


def train_ingredients(settings: IngredientsSettings) -> dict[str, Any]:
    """Train the ingredients that are neither finished nor another job's. Under a launcher, every rank calls it."""
    return execute(IngredientsJob(settings))


class IngredientsJob(Job[IngredientsSettings]):
    command = "ingredients"
    free_to_change = Job.free_to_change | {"from_", "step", "only", "corpus", "compile", "graphs"}
    shares_folder = True

    def __init__(self, settings: IngredientsSettings, parent_settings: PretrainSettings | None = None) -> None:
        """With `parent_settings`, it can be checked before the parent has run."""
        super().__init__(settings)
        self.names, self._parent_settings = chosen_ingredients(settings.only), parent_settings

    def check(self) -> None:
        for name in self.names:
            PretrainJob(self._settings_of(name)).check()

    def resumes(self, folder: RunFolder) -> bool:
        """Another job may have started the folder and saved nothing yet. --overwrite with --only spares the others."""
        if not self.settings.overwrite:
            return folder.has_work or (is_run(folder.path) and "parent" in folder.record() and can_resume(self, folder))
        spared = [run.path for run in folder.members() if run.has_work and run.path.name not in self.names]
        if not (self.settings.only and spared):
            return False
        if not can_resume(self, folder):
            raise InputError(f"{spared[0]} was made with other settings. Leave out --only to start all again.")
        return True

    def plan(self, saved: RunFolder | None) -> Plan:
        parent, step = self._parent
        inputs = {"--from": parent.identity(), **corpus_fingerprints(self._corpus)} | ({"--step": step} if step else {})
        are_finished = saved and all(RunFolder(saved.path / name).summary for name in self.names)
        return Plan(inputs, members=self.names, has_work_left=self.settings.overwrite or not are_finished)

    def run(self, run: Run) -> Summary:
        if run.is_resumed:
            run.begin()
        else:
            run.begin(partial(self._save_branch, run.cluster.on_main(self._new_branch)))
        path, lineage, diverged = run.folder.path, run.record["parent"], []
        branch = Branch(RunFolder(path / PARENT), lineage["step"], lineage["name"])
        for name in self.names:
            run.cluster.on_main(lambda: _require_unchanged(run))
            settings = self._settings_of(name, branch.step).replace(out=path / name)
            settings = settings.replace(overwrite=self.settings.overwrite and run.is_resumed)
            try:
                run.member(IngredientJob(settings, branch, self._blueprint, self._corpus))
            except BusyError:
                say(f"Another job is training {path / name}.")
            except DivergedError:  # or every job would stop here, and none reach the others
                warn(f"{name} diverged.")
                diverged.append(name)
        summary = run.cluster.on_main(lambda: self._sum_up(run.folder))
        if diverged:
            raise DivergedError(f"{', '.join(diverged)} diverged. Start all again with a lower --lr and --overwrite.")
        conclude_ingredients(summary)
        return summary

    def dry_run(self) -> Summary:
        branch, costliest = self._new_branch(), max(self.names, key=lambda name: len(INGREDIENTS[name]))
        timed = execute(IngredientJob(self._settings_of(costliest, branch.step), branch, self._blueprint, self._corpus))
        runs, seconds = len(self.names), len(self.names) * timed["expected_seconds"]
        say(f"That is for one of the costlier ingredients. Expect up to {duration(seconds)} for the {runs}.")
        return timed | {"runs": runs, "expected_seconds": seconds}

    @cached_property
    def _parent(self) -> tuple[RunFolder, int | None]:
        return pretraining_run(self.settings.from_, self.settings.step)

    @cached_property
    def _blueprint(self) -> Blueprint:
        settings, blueprint = self.settings, Blueprint.load(self._parent[0].path)
        for config in (blueprint.encoder, blueprint.generator):
            if (settings.seq_len or 0) > (limit := longest_input(config)):
                raise InputError(f"--seq-len {settings.seq_len} is more than the parent's {limit} positions.")
            if settings.dropout is not None:
                set_dropout(config, settings.dropout)
        return blueprint

    @cached_property
    def _corpus(self) -> Corpus:
        named_by = None if self.settings.corpus else self._parent[0]
        return corpus_of_run(self._settings_of(self.names[0]), self._blueprint.tokenizer, named_by)

    def _settings_of(self, name: str, step: int = 1) -> PretrainSettings:
        self._parent_settings = self._parent_settings or PretrainSettings.load(self._parent[0].path / CONFIG)
        return ingredient_settings(name, self.settings, self._parent_settings, step)

    def _new_branch(self) -> Branch:
        parent, step = self._parent
        return Branch(parent, parent.sound_step(step), parent.path.resolve().name)

    def _save_branch(self, branch: Branch, folder: RunFolder) -> dict[str, Any]:
        branch.copy_to(folder.path / PARENT)
        return {"data": {**self.plan(None).inputs, "--step": branch.step}, "parent": branch.record()}

    def _sum_up(self, folder: RunFolder) -> Summary:
        """Write the summary of all ingredients, whichever job trained them."""
        with claim_run_folder(str(folder.path), self.command, wait=True):
            members = folder.record()["members"]
            runs = {name: RunFolder(folder.path / name).summary for name in INGREDIENTS if name in members}
            summary = {
                "finished": all(runs.values()),
                "out": str(folder.path),
                "parent": folder.record()["parent"],
                "ingredients": {name: run for name, run in runs.items() if run},
                "unfinished": [name for name, run in runs.items() if not run],
            }
            folder.write_summary(summary)
        return summary


class IngredientJob(PretrainJob):
    """A pretraining run that starts from another's checkpoint."""

    def __init__(self, settings: PretrainSettings, branch: Branch, blueprint: Blueprint, corpus: Corpus) -> None:
        super().__init__(settings)
        self.branch, self.blueprint, self.corpus = branch, blueprint, corpus

    def resolve(self, saved: RunFolder | None) -> None:
        """Its settings are its parent's, which are complete."""

    def plan(self, saved: RunFolder | None) -> Plan:
        return Plan(corpus_fingerprints(self.corpus))

    def training(self, *, resumed: bool) -> Training:
        branch = self.branch
        say(f"\nAn ingredient, from step {branch.step:,} of {branch.name}:")
        training = self.training_of(Networks(self.blueprint), branch.sequences_read)
        self._lineage = {"parent": branch.record(), "losses": list(training.stage.loss_weights)}
        return replace(training, facts=training.facts | self._lineage, start=None if resumed else branch.snapshot())

    def write_start(self, folder: RunFolder) -> dict[str, Any]:
        self._teacher = self.branch.run.record().get("teacher")
        return super().write_start(folder) | self._lineage

    def record_trained_rows(self, folder: RunFolder) -> None:
        if trained_on := read_inherited(self.branch.run.path):
            trained_on.save(folder.path / BLUEPRINT / TRAINED_ON)

    def conclude(self, summary: Summary) -> None:
        """The ingredients are shown together, at the end."""


def _require_unchanged(run: Run) -> None:
    if any(run.folder.record().get(part) != run.record[part] for part in ("settings", "data")):
        raise MulticourseError(f"Another job has started {run.folder.path} again, with other settings.")
