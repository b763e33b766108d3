"""One fine-tuning run: train on a task, choose on dev, export the model, and score it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from multicourse.console import counted, hushed, say
from multicourse.errors import InputError
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.defaults import RecipeParts, with_defaults
from multicourse.finetune.inputs import TaskInputs
from multicourse.finetune.learner import Learner
from multicourse.finetune.loader import dev_scores
from multicourse.finetune.model.export import export_model
from multicourse.finetune.model.start import related_head, saved_head
from multicourse.finetune.model.task_model import SavedModel, TaskModel
from multicourse.finetune.predict.evaluate import expect_all, predictions_of, write_all
from multicourse.finetune.predict.files import PredictionFile, write_mistakes
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.stage import CALIBRATED_LOSS, LOGIT_SCALE, calibration, merit
from multicourse.finetune.task.baselines import Baselines
from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.findings import Findings
from multicourse.finetune.task.leakage import TrainedOn
from multicourse.finetune.task.metrics import result
from multicourse.finetune.task.subsets import subset
from multicourse.models.loading import TASK_MODEL
from multicourse.runs.driver import Job, Plan, Run
from multicourse.runs.folder import RunFolder, Summary
from multicourse.runs.training import Trained, Training, TrainingJob
from multicourse.train.stage import Metrics

PREDICTIONS = "predictions"
UNLABELLED, ALL_ROWS = "unlabelled", "all-rows"  # the folders of the further loops, and their keys in the summary
# These name the model and the data, which are compared by their content. --eval-every decides the best checkpoint.
FREE_TO_CHANGE = (Job.free_to_change - {"eval_every"}) | {
    *("model", "task", "tasks", "data", "train", "dev", "dev_share", "test", "unlabelled", "teacher", "resemble"),
    *ReadingSettings.model_fields,
}


class FinetuneJob(TrainingJob[FinetuneSettings]):
    command = "finetune"
    free_to_change = FREE_TO_CHANGE

    def __init__(self, settings: FinetuneSettings, inputs: TaskInputs, *, is_trial: bool = False) -> None:
        """The model of a trial is scored by the caller, so it gets no baselines and never learns from dev."""
        super().__init__(settings)
        self.inputs, self.is_trial = inputs, is_trial

    def check(self) -> None:
        self.inputs.check(self.settings)

    def decisive_settings(self) -> dict[str, Any]:
        return self._learner().settings.model_dump(exclude=self.free_to_change)

    def resumes(self, folder: RunFolder) -> bool:
        resumes = super().resumes(folder)
        if resumes and folder.members():
            raise InputError(
                f"{folder.path} holds several runs. Repeat its grid, seeds or tasks, or choose another --out."
            )
        return resumes

    def plan(self, saved: RunFolder | None) -> Plan:
        self.learner = self._learner()
        self.settings = self.learner.settings
        return Plan(self.inputs.fingerprints())

    def training(self, *, resumed: bool) -> Training:
        learner, settings, data = self.learner, self.settings, self.inputs.data
        self.findings = Findings(data.findings)
        network = learner.new_network() if resumed else learner.start()
        training = learner.training(network, data.dev["dev"], self.findings)
        loop, loader = training.settings, training.stage.loader  # type: ignore[attr-defined]

        windows = f" in {loader.inputs:,} windows" if loader.inputs > len(learner.rows) else ""
        length = f"{loop.train_minutes:g} min" if loop.train_minutes else counted(loop.steps, "step")
        say(
            f"{data.task.title or data.task.name}: {len(learner.train):,} examples{windows}, {length} "
            f"({loader.epochs.steps:,} an epoch) at a learning rate of {loop.lr:g}, seed {settings.seed}, from "
            f"{learner.describe_head()}. Running on {training.layout.describe()}."
        )
        facts = data.task.facts({"train": len(learner.train)} | {name: len(rows) for name, rows in data.dev.items()})
        facts |= {"held_out": data.held_out, "lr": loop.lr, "batch_size": loop.batch_size, "seed": loop.seed}
        facts |= {"epochs": None if settings.steps or settings.train_minutes else settings.epochs[0]}
        facts |= {"taught": len(teacher.answers)} if (teacher := self.inputs.teacher) else {}
        return replace(training, facts=facts | {"recipe": settings.recipe})

    def continued(self, run: Run, trained: Trained) -> Trained:
        """Dev chooses between the start, the trained model and its student. Then that choice learns from dev too."""
        self.precision, recipe = trained.summary["precision"], self.learner.recipe
        trained.summary["best_step"] = trained.position.best_step or trained.position.step
        trained.summary["stopped_early"] = trained.stopped_early
        has_start = recipe.fits_head or (recipe.checks_start and self.learner.has_trained_head)
        teacher = self._or_its_start(run, trained) if has_start else trained
        chosen = self._or_its_student(run, teacher) if self._teaches_itself else teacher
        chosen.summary.update(self.learner.kind.tune(self.learner.task, chosen.evaluation))
        chosen.summary.update({LOGIT_SCALE: chosen.evaluation[LOGIT_SCALE]} if recipe.calibrates else {})

        self.final, self.dev_predictions = self.learner, {}
        if not recipe.learns_from_all:
            return chosen
        dev = self.inputs.data.dev["dev"]
        self.dev_predictions["dev"] = predictions_of(self._model(run, chosen), dev, self.findings)
        self.final = self.learner.with_rows(dev)
        chosen.summary["all_rows"] = len(self.final.train)
        say(f"Dev is scored, so the model now learns from all {len(self.final.train):,} rows.")
        return replace(chosen, weights=self._repeated(run, teacher, with_student=chosen is not teacher))

    def export(self, folder: RunFolder, trained: Trained) -> None:
        final, used = self.final, trained.summary.get(UNLABELLED, {}).get("kept")
        network = final.network(trained.weights, trained.evaluation)
        facts = trained.summary | {"head_seed": None if final.has_trained_head else self.settings.head_seed}
        rows = TrainedOn.from_examples(final.task, [*final.rows, *(self.inputs.unlabelled if used else ())])
        rows |= self.inputs.seen
        source, sample = self.inputs.source, self.inputs.data.dev["dev"]
        export_model(
            folder.path / TASK_MODEL, network, final.kind, final.task, source, facts, trained.evaluation, rows, sample
        )

    def score(self, run: Run, trained: Trained) -> Summary:
        """The scores are those of the saved files, as `evaluate` would find them, unless dev was trained on since."""
        data, learner, path = self.inputs.data, self.learner, run.folder.path
        saved = SavedModel.open(str(path / TASK_MODEL))
        model = saved.load(learner.kind.inference_config, data.task.labels, self.precision, run.cluster)
        baselines = Baselines(
            data.task, learner.train, data.dev["dev"], partial(self.inputs.frozen.vectors, model.kind)
        )

        def scored(name: str, rows: Sequence[Example], *, with_dev: bool = False) -> Summary:
            predictions = self.dev_predictions.get(name) or predictions_of(model, rows, self.findings)
            run.cluster.on_main(partial(self._write, path / PREDICTIONS, name, rows, predictions))
            others = {} if self.is_trial else baselines.beside(rows, with_dev=with_dev)
            others |= self.inputs.teacher.beside(data.task, rows) if self.inputs.teacher else {}
            return result(data.task, rows, predictions) | others

        sets = {name: scored(name, rows) for name, rows in data.dev.items()}
        summary = sets["dev"] | {"sets": sets, "data": self.findings}
        if self.inputs.test:
            summary["test"] = scored("test", self.inputs.test, with_dev=learner.recipe.learns_from_all)
        return summary

    def dry_run(self) -> Summary:
        timed, learner = super().dry_run(), self.learner
        further = len(self.inputs.unlabelled) / timed["batch_size"] / timed["steps"] if self._teaches_itself else 0
        repeats = 1 + len(self.inputs.data.dev["dev"]) / len(learner.train) if learner.recipe.learns_from_all else 0
        return timed | {"expected_seconds": timed["expected_seconds"] * (1 + further) * (1 + repeats)}

    @property
    def _teaches_itself(self) -> bool:
        return bool(self.settings.unlabelled and not self.settings.teacher)

    def _learner(self) -> Learner:
        settings, data, source = self.settings, self.inputs.data, self.inputs.source
        train = subset(data.train, data.task.kind, settings.seed, fraction=settings.fraction, shots=settings.shots)
        if settings.recipe == "default" and not (settings.head or saved_head(source, data.task)):
            settings = settings.replace(head=related_head(source, data.task))
        recipe = RecipeParts.choose(settings, data, train, source, is_trial=self.is_trial)
        # The seeds of a sweep share their head's start, so that they can make a soup.
        settings = with_defaults(settings, recipe, data.task, train, source, head_seed=self.inputs.settings.seed)
        return Learner(settings, recipe, self.inputs, train)

    def _or_its_start(self, run: Run, trained: Trained) -> Trained:
        learner, task, dev = self.learner, self.learner.task, self.inputs.data.dev["dev"]
        start = learner.start()
        weights = weights_of(start)
        predictions, _ = TaskModel.ready(start, learner.kind, self.precision, run.cluster).predict(dev)
        evaluation = dev_scores(learner.kind, task, dev, predictions)
        evaluation |= calibration(task, dev, predictions) if learner.recipe.calibrates else {}
        trained.summary["start"] = {"metrics": {name: evaluation[name] for name in task.scored_by}}
        # Training helps far more often than it harms, and one row of a classifier's dev is luck.
        luck = 1.5 / len(dev) if task.spec.has_classes else 0
        if run.cluster.on_main(lambda: self._score(evaluation) <= self._score(trained.evaluation) + luck):
            return trained
        say("Training lowered the dev score, so the model is kept as it started.")
        trained.summary["best_step"] = 0
        return replace(trained, weights=weights, evaluation=evaluation)

    def _or_its_student(self, run: Run, teacher: Trained) -> Trained:
        """A few rows cannot confirm a point of accuracy, and tell far more by their loss."""
        say(f"Learning from {counted(len(self.inputs.unlabelled), 'unlabelled text')}.")
        student = self._student(run, UNLABELLED, self.learner, teacher, self.inputs.data.dev["dev"])
        before, after = (model.evaluation[CALIBRATED_LOSS] or 0 for model in (teacher, student))
        start, headline = teacher.summary.get("start"), self.learner.task.scored_by[0]
        is_kept = after < before and (not start or student.evaluation[headline] >= start["metrics"][headline])
        verdict = {"texts": len(self.inputs.unlabelled), "kept": is_kept, "loss_without": before, "loss_with": after}
        teacher.summary[UNLABELLED] = verdict
        return replace(teacher, weights=student.weights, evaluation=student.evaluation) if is_kept else teacher

    def _repeated(self, run: Run, teacher: Trained, *, with_student: bool) -> dict[str, Any]:
        """The weights that the steps which dev chose give on all rows."""
        start = self.final.start()
        weights = weights_of(start)
        if teacher.summary["best_step"]:
            with hushed():
                training = self.final.training(start, [], Findings())
            weights = self.train_further(run, ALL_ROWS, training).weights
        if with_student:
            teacher = replace(teacher, weights=weights)
            weights = self._student(run, f"{ALL_ROWS}-{UNLABELLED}", self.final, teacher, []).weights
        return weights

    def _student(self, run: Run, name: str, learner: Learner, teacher: Trained, dev: Sequence[Example]) -> Trained:
        answers = predictions_of(self._model(run, teacher), self.inputs.unlabelled, Findings())
        network = learner.network(run.cluster.on_main(lambda: teacher.weights))
        with hushed():
            training = learner.self_training(network, answers, dev)
        return self.train_further(run, name, training)

    def _model(self, run: Run, trained: Trained) -> TaskModel:
        network = self.learner.network(run.cluster.on_main(lambda: trained.weights), trained.evaluation)
        return TaskModel.ready(network, self.learner.kind, self.precision, run.cluster)

    def _score(self, evaluation: Metrics) -> float:
        return merit(evaluation, self.learner.recipe.chosen_by)[0]

    def _write(self, folder: Path, name: str, rows: Sequence[Example], predictions: Sequence[Prediction]) -> None:
        task = self.learner.task
        out = PredictionFile(folder / f"{name}.jsonl", task.kind, task.labels)
        expect_all(out, rows)
        write_all(out, rows, predictions)
        write_mistakes(folder / f"{name}-mistakes.csv", task, rows, predictions)


def weights_of(network: Any) -> dict[str, Any]:
    return {name: parameter.detach().clone() for name, parameter in network.named_parameters()}
