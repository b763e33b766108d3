"""The fine-tuning recipe. `fine_tune` is the whole run, and its parts follow in the order in which it calls them.

defaults.py says which parts suit a run, and docs/few-labels.md gives the reasons. All ranks call every function.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from multicourse.console import counted, say
from multicourse.finetune.kinds.base import Kind
from multicourse.finetune.learner import Learner
from multicourse.finetune.model.export import export_model, write_task_card
from multicourse.finetune.model.networks import rescale_output
from multicourse.finetune.model.task_model import SavedModel, TaskModel
from multicourse.finetune.predict.evaluate import expect_all, predictions_of, write_all
from multicourse.finetune.predict.files import PredictionFile, write_mistakes
from multicourse.finetune.stage import CALIBRATED_LOSS, LOGIT_SCALE, merit
from multicourse.finetune.task.examples import Example, Prediction
from multicourse.finetune.task.findings import Findings
from multicourse.finetune.task.leakage import TrainedOn
from multicourse.finetune.task.metrics import result, scores
from multicourse.finetune.task.task import Task
from multicourse.finetune.unlabelled import objection_to
from multicourse.finetune.wording import account
from multicourse.models.folder import TASK_MODEL
from multicourse.runs.driver import Run
from multicourse.runs.folder import Summary
from multicourse.runs.training import Loops
from multicourse.train.loop import DivergedError
from multicourse.train.stage import Metrics

PREDICTIONS = "predictions"
UNLABELLED, ALL_ROWS = "unlabelled", "all-rows"  # the subfolders of the further loops


@dataclass(frozen=True)
class Candidate:
    """A model that the run may save."""

    weights: Mapping[str, Tensor]
    rows: Sequence[Example]  # the labelled rows that it has learned from, with the labels' names
    scores: Metrics  # on dev, with the temperature and the thresholds that did best there
    step: int = 0  # of its training on `rows`
    texts: Sequence[Example] = ()  # the unlabelled texts that it has learned from
    history: Summary = field(default_factory=dict)  # what led to it, as the summary has it

    def with_facts(self, **facts: Any) -> "Candidate":
        return replace(self, history=self.history | facts)


def fine_tune(run: Run, learner: Learner) -> Summary:
    """Returns the run's one record, from which the terminal, the card and the report are all written.

    A part that trains returns None if the run has to stop. Its work is then saved, and the same command resumes it.
    """
    loops, parts, model_folder = Loops(run), learner.parts, run.folder.path / TASK_MODEL

    start = fit_head(run, learner)
    if not (trained := train(run, learner, loops, start)):
        return loops.summary
    chosen = choose(run, learner, start, trained)

    tested = self_train(run, learner, loops, chosen) if parts.self_trains else chosen
    if not tested:
        return loops.summary

    saved = tested
    if parts.refits and (chosen.step or parts.fits_head or tested.texts):  # or it has learned from no row
        try:
            if not (refitted := refit(run, learner, loops, chosen, tested)):
                return loops.summary
            saved = verify(run, learner, tested, refitted)
        except DivergedError:
            saved = tested.with_facts(refit_failed=True)

    network, kind = calibrate(learner, saved)
    run.cluster.on_main(lambda: export(model_folder, learner, saved, network, kind))

    summary = loops.summary | saved.history | kind.threshold_facts() | score(run, learner, tested, saved)
    source, task = learner.inputs.source, learner.task
    run.cluster.on_main(lambda: write_task_card(model_folder, source, network, kind, task, account(summary)))
    return summary


def fit_head(run: Run, learner: Learner) -> Candidate:
    """The model before any step. It has scores only if its head is fitted or trained, and may be worth keeping."""
    network = learner.start(learner.rows)
    weights, competes = _weights_of(network), learner.parts.checks_start and learner.has_useful_head
    return Candidate(weights, learner.rows, learner.evaluate(network, run.cluster) if competes else {})


def train(run: Run, learner: Learner, loops: Loops, start: Candidate) -> Candidate | None:
    """The best step on dev, or the last where dev is too small to tell."""
    if not (trained := loops.train(learner.first_training(learner.network(start.weights)))):
        return None
    step, weights = trained.position.best_step or trained.position.step, run.cluster.on_main(lambda: trained.weights)
    had_choice = learner.parts.chooses_step and trained.position.step > learner.steps_between_evaluations
    history = {"best_step": step, "dev_chose_step": had_choice, "stopped_early": trained.stopped_early}
    return Candidate(weights, start.rows, trained.evaluation, step, history=history)


def choose(run: Run, learner: Learner, start: Candidate, trained: Candidate) -> Candidate:
    """The trained model, unless its start is clearly better on dev."""
    if not start.scores:
        return trained
    trained = trained.with_facts(start=_as_result(learner, start.scores), trained=_as_result(learner, trained.scores))
    if not _is_clearly_better(run, learner, start.scores, trained.scores):
        return trained
    return replace(start, history=trained.history).with_facts(best_step=0)


def self_train(run: Run, learner: Learner, loops: Loops, chosen: Candidate) -> Candidate | None:
    """`chosen` after it has learned from its own answers to the unlabelled texts, if dev confirms a gain."""
    texts, headline = learner.inputs.unlabelled, learner.task.scored_by[0]
    answers = _predict(run, learner, chosen, texts)
    if objection := objection_to(texts, answers, chosen.rows, learner.dev):
        return chosen.with_facts(unlabelled={"texts": len(texts), "kept": False, "objection": objection})

    say(f"Learning from {counted(len(texts), 'unlabelled text')}.")
    if not (student := _train_student(run, learner, loops, UNLABELLED, chosen, answers, learner.dev)):
        return None
    # A few rows cannot confirm a point of accuracy, and tell far more by their loss.
    before, after = (candidate.scores[CALIBRATED_LOSS] or 0 for candidate in (chosen, student))
    start = chosen.history.get("start")
    is_kept = after < before and (not start or student.scores[headline] >= start["metrics"][headline])
    verdict = {"texts": len(texts), "kept": is_kept, "loss_without": before, "loss_with": after}
    return (student if is_kept else chosen).with_facts(unlabelled=verdict)


def refit(run: Run, learner: Learner, loops: Loops, chosen: Candidate, tested: Candidate) -> Candidate | None:
    """Repeat on train and dev together the training that led to `chosen`, and from there to `tested`.

    No row is then left to tune on, so the result takes the temperature and the thresholds of `tested`.
    """
    say(f"Dev is scored, so the model now learns from all {len(learner.all_rows):,} rows.")
    rows = [*learner.all_rows, *learner.label_names]
    refitted = replace(chosen, weights=_weights_of(learner.start(rows)), rows=rows)
    if chosen.step:
        trained = loops.train(learner.repeated_training(learner.network(refitted.weights), rows, chosen.step), ALL_ROWS)
        if not trained:
            return None
        refitted = replace(refitted, weights=run.cluster.on_main(lambda: trained.weights))
    if tested.texts:
        answers = _predict(run, learner, refitted, tested.texts)
        if not (student := _train_student(run, learner, loops, f"{ALL_ROWS}-{UNLABELLED}", refitted, answers, dev=[])):
            return None
        refitted = student
    return replace(tested, weights=refitted.weights, rows=rows)


def verify(run: Run, learner: Learner, tested: Candidate, refitted: Candidate) -> Candidate:
    """A model that has learned from dev must do as well there as one that has not. Otherwise its training failed."""
    dev = learner.dev
    before, after = (scores(learner.task, dev, _predict(run, learner, each, dev)) for each in (tested, refitted))
    if _is_clearly_better(run, learner, before, after):
        return tested.with_facts(refit_failed=True)
    return refitted.with_facts(all_rows=len(learner.all_rows))


def calibrate(learner: Learner, candidate: Candidate) -> tuple[Any, Kind]:
    """The network with the temperature, the thresholds and the targets' units folded into its head, and its kind."""
    network, kind = learner.network(candidate.weights), replace(learner.kind)
    kind.tune(learner.task, candidate.scores)
    rescale_output(network, candidate.scores.get(LOGIT_SCALE) or 1, 0)
    rescale_output(network, kind.spread, kind.mean)
    return network, replace(kind, mean=0.0, spread=1.0)


def export(folder: Path, learner: Learner, saved: Candidate, network: Any, kind: Kind) -> None:
    inputs = learner.inputs
    trained_on = TrainedOn.from_examples(learner.task, [*saved.rows, *saved.texts]) | inputs.seen
    head_seed = None if learner.has_trained_head else learner.settings.head_seed
    export_model(folder, network, kind, learner.task, inputs.source, head_seed, trained_on, learner.dev)


def score(run: Run, learner: Learner, tested: Candidate, saved: Candidate) -> Summary:
    """Score the saved files as `evaluate` would. If they have learned from dev, `tested` is scored on dev instead."""
    task, inputs, findings, path = learner.task, learner.inputs, learner.findings, run.folder.path
    stored = SavedModel.open(str(path / TASK_MODEL))
    assert stored.inference_config
    model = stored.load(stored.inference_config, task.labels, learner.precision, run.cluster)
    baselines = learner.baselines()

    def score_set(name: str, rows: Sequence[Example], candidate: Candidate) -> Summary:
        if candidate.weights is saved.weights:
            guesses = predictions_of(model, rows, findings)
        else:
            guesses = _predict(run, learner, candidate, rows, findings)
        run.cluster.on_main(partial(_write_predictions, path / PREDICTIONS, name, task, rows, guesses))
        rivals = baselines.beside(rows, candidate.rows) if baselines else {}
        rivals |= inputs.teacher.score_beside(task, rows) if inputs.teacher else {}
        return result(task, rows, guesses) | rivals

    sets = {name: score_set(name, rows, tested) for name, rows in inputs.data.dev.items()}
    test = {"test": score_set("test", inputs.test, saved)} if inputs.test else {}
    temperature = {LOGIT_SCALE: saved.scores[LOGIT_SCALE]} if learner.parts.calibrates else {}
    return temperature | sets["dev"] | {"sets": sets, "data": findings} | test


def _train_student(
    run: Run,
    learner: Learner,
    loops: Loops,
    subfolder: str,
    candidate: Candidate,
    answers: Sequence[Prediction],
    dev: Sequence[Example],
) -> Candidate | None:
    training = partial(learner.self_training, rows=candidate.rows, answers=answers, dev=dev)
    if not (trained := loops.train(training(learner.network(candidate.weights)), subfolder)):
        return None
    weights = run.cluster.on_main(lambda: trained.weights)
    return replace(candidate, weights=weights, scores=trained.evaluation, texts=learner.inputs.unlabelled)


def _predict(
    run: Run, learner: Learner, candidate: Candidate, rows: Sequence[Example], findings: Findings | None = None
) -> list[Prediction]:
    """The answers that the candidate would give if it were saved."""
    model = TaskModel.ready(*calibrate(learner, candidate), learner.precision, run.cluster)
    return predictions_of(model, rows, Findings() if findings is None else findings)


def _is_clearly_better(run: Run, learner: Learner, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """Rank 0 decides, since the ranks may round differently."""
    first, second = (merit(dict(each), learner.parts.chosen_by)[0] for each in (ours, theirs))
    return run.cluster.on_main(lambda: first > second + learner.task.spec.luck(learner.dev))


def _as_result(learner: Learner, evaluation: Metrics) -> Summary:
    """Where there is a threshold, the score that counts is that at the one which would be saved."""
    metrics = {name: evaluation.get(f"best_{name}", evaluation[name]) for name in learner.task.scored_by}
    return {"examples": len(learner.dev), "metrics": metrics}


def _weights_of(network: Any) -> dict[str, Tensor]:
    return {name: parameter.detach().clone() for name, parameter in network.named_parameters()}


def _write_predictions(
    folder: Path, name: str, task: Task, rows: Sequence[Example], predictions: Sequence[Prediction]
) -> None:
    out = PredictionFile(folder / f"{name}.jsonl", task.kind, task.labels)
    expect_all(out, rows)
    write_all(out, rows, predictions)
    write_mistakes(folder / f"{name}-mistakes.csv", task, rows, predictions)
