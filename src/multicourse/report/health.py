"""A plain verdict on a run, from its log and its summary."""

import math
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any, Literal, NamedTuple

from multicourse.config.training import MOST_SKIPS_IN_A_ROW
from multicourse.finetune.task.metrics import upwards
from multicourse.finetune.wording import beats_chance, defeats, main_set, score_title, tie_with_constant
from multicourse.pretrain.wording import (
    CHANCE,
    CHECK_SCORE,
    CHECK_START,
    LEARNED,
    WINDOW,
    check_progress,
    forgetting,
    outcome,
)
from multicourse.report.answers import baseline_bars, tasks_of
from multicourse.report.runs import ReportedRun

Level = Literal["failed", "doubtful", "too early", "healthy"]
LEVELS: tuple[Level, ...] = ("failed", "doubtful", "too early", "healthy")
RISE, BLOW_UP = 1.1, 2  # ratios of held-out losses
MANY_SKIPS = 0.01  # of the steps


class Finding(NamedTuple):
    level: Level
    text: str


def verdict(run: ReportedRun) -> Finding | None:
    """The worst level, and all that was found at it. None for what did not train."""
    if not (run.lines or run.summary.get("diverged") or "metrics" in run.summary):
        return None
    findings = list(_stability(run))
    if run.stage != "pretrain":
        findings += _tasks(run)
    elif run.lines:
        findings += [*_detection(run), *_masked_model(run), *_against_the_start(run)]
        findings = findings or list(_held_out_loss(run))  # spans and neighbours have no figure of their own
    if not findings:
        return Finding("too early", "It has not been scored on held-out data yet.")
    worst = min((finding.level for finding in findings), key=LEVELS.index)
    return Finding(worst, " ".join(finding.text for finding in findings if finding.level == worst))


def _stability(run: ReportedRun) -> Iterator[Finding]:
    skips, last = len(run.series("skipped")), run.lines[-MOST_SKIPS_IN_A_ROW:]
    diverged = run.summary.get("diverged")  # of a grid, its members' names
    if diverged and isinstance(diverged, list):
        yield Finding("doubtful", f"These runs diverged, and were left out: {', '.join(diverged)}.")
    elif diverged or (len(last) == MOST_SKIPS_IN_A_ROW and all(line.get("skipped") for line in last)):
        yield Finding("failed", "It diverged: its gradients stopped being finite. Lower --lr.")
    elif skips and skips > max(MANY_SKIPS * run.lines[-1]["step"], MOST_SKIPS_IN_A_ROW):
        yield Finding("doubtful", f"{skips:,} steps were skipped, as their gradients were not finite.")
    # A finished fine-tuning run keeps its best step, and a pretraining run its last.
    if (run.stage == "pretrain" or not run.is_finished) and run.has_evaluation and "loss" not in run.evaluation:
        yield Finding("failed", "It diverged: its held-out loss stopped being finite. Lower --lr.")


def _detection(run: ReportedRun) -> Iterator[Finding]:
    if collapse := _collapse(run):
        yield Finding("failed", collapse)
        return
    if not (aucs := run.aucs):
        return
    scores = ", ".join(f"{name} {auc:.2f}" for name, auc in aucs.items())
    if max(aucs.values()) < LEARNED:
        level: Level = "doubtful" if _is_past_halfway(run) else "too early"
        yield Finding(level, f"Detection is near chance, which is an AUC of 0.5: {scores}.")
    yield Finding("healthy", f"Held-out AUC: {scores}. Only fine-tuning or probes can show that the encoder is useful.")


def _collapse(run: ReportedRun) -> str | None:
    """The alarm that stopped the run, or else a logged AUC that has fallen back to chance."""
    if run.failure:
        return run.failure
    logged = {name.removesuffix("/auc") for line in run.lines for name in line if name.endswith("/auc")}
    courses = [name for name in logged if run.series(f"loss/{name}")]
    for prefix, window in (("eval/", 1), ("", WINDOW)):
        aucs = [fmean(step) for step in zip(*(run.series(f"{prefix}{name}/auc") for name in courses), strict=False)]
        means = [fmean(aucs[end - window : end]) for end in range(window, len(aucs) + 1)]
        if means and means[-1] < CHANCE and max(means) > LEARNED:
            return f"The discriminator has collapsed: its AUC is {means[-1]:.2f}, and was {max(means):.2f} at best."
    return None


def _masked_model(run: ReportedRun) -> Iterator[Finding]:
    """The generator, or with `--courses mlm` the encoder itself."""
    if _is_past_halfway(run) and (complaint := forgetting(run.evaluation)):
        yield Finding("doubtful", complaint)
    if not (losses := run.series("eval/loss/mlm")):
        return
    model = "generator" if run.aucs else "encoder"
    if losses[-1] > RISE * min(losses):
        yield Finding("doubtful", f"The {model}'s held-out loss rose from {min(losses):.2f} to {losses[-1]:.2f}.")
    elif _is_past_halfway(run) and losses[-1] > run.summary.get("unigram_entropy", math.inf):
        yield Finding("doubtful", f"The {model} fills masks no better than token frequencies would.")
    elif not run.aucs:
        yield Finding("healthy", f"The held-out loss at masks is {losses[-1]:.2f}.")


def _against_the_start(run: ReportedRun) -> Iterator[Finding]:
    figures, comparison = run.evaluation, run.summary.get("comparison")
    if comparison and comparison["worse"]:
        yield Finding("doubtful" if comparison["share"] else "failed", outcome(comparison))
    elif CHECK_SCORE in figures:
        behind: Level = "doubtful" if _is_past_halfway(run) else "too early"
        yield Finding("healthy" if figures[CHECK_SCORE] >= figures[CHECK_START] else behind, check_progress(figures))
    elif comparison:
        yield Finding("healthy" if comparison["before"] else "doubtful", outcome(comparison))


def _held_out_loss(run: ReportedRun) -> Iterator[Finding]:
    if len(losses := run.series("eval/loss")) > 1:
        first, last = losses[0], losses[-1]
        level: Level = "healthy" if last < first else "doubtful" if last > BLOW_UP * first else "too early"
        yield Finding(level, f"The held-out loss has gone from {first:.3g} to {last:.3g}.")


def _tasks(run: ReportedRun) -> Iterator[Finding]:
    summary = run.summary
    if not run.is_finished:
        yield from _held_out_loss(run)
    elif "ways" in summary and (accuracy := summary["accuracy"]) is not None:
        figures = f"Accuracy {accuracy:.3g} on the dev classes, where chance gives {1 / summary['ways']:.3g}."
        yield Finding("healthy" if beats_chance(summary) else "doubtful", figures)
    else:
        yield from map(task_finding, tasks_of(summary))


def task_finding(task: Mapping[str, Any]) -> Finding:
    """By the test set if there is one. The baselines are tuned on dev, which is also smaller."""
    metric, (name, result) = task["metric"], main_set(task)
    if lost := defeats(result, metric):
        return Finding("doubtful", f"{task['task']}: a baseline has a higher {score_title(task, name)}. {lost}")
    score = result["metrics"][metric]
    figures = f"{score_title(task, name)} is {score:.3g}"
    if "baseline" not in result:
        is_nothing = metric != "rmse" and score <= 0
        return Finding("doubtful" if is_nothing else "healthy", f"{task['task']}: {figures}, with no baseline.")
    if tie := tie_with_constant(task):
        return Finding("doubtful", tie)
    best = max(baseline_bars(result, metric), key=lambda bar: upwards(metric, bar.score))
    text = f"{task['task']}: {figures}, against {best.score:.3g} for {best.name}"
    text += ", the best baseline." if len(result.get("baselines", ())) > 1 else "."
    is_close = (interval := result.get("interval")) and best.score >= interval[0]
    return Finding("healthy", f"{text} That is within the model's 95% interval." if is_close else text)


def _is_past_halfway(run: ReportedRun) -> bool:
    if run.is_finished:
        return True
    if minutes := run.settings.get("train_minutes"):
        return run.lines[-1]["seconds"] > 60 * minutes / 2
    return run.lines[-1]["step"] > run.settings.get("steps", 0) / 2
