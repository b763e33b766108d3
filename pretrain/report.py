"""What a pretraining run tells its user at the start and at the end."""

import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from multicourse.console import say, table, warn
from multicourse.courses.curriculum import Curriculum
from multicourse.pretrain.corpus.store import Corpus
from multicourse.pretrain.model.blueprint import shape_of
from multicourse.pretrain.sentences import SentenceTraining
from multicourse.pretrain.stage import Pretraining
from multicourse.pretrain.wording import (
    BASELINE,
    CHANCE,
    CHECK,
    CHECK_SCORE,
    CHECK_START,
    SCORE,
    TITLES,
    check_progress,
    describe_skills,
    forgetting,
    outcome,
)
from multicourse.train.layout import Layout

EXAMPLE = "The function returns a of list all the the names in the banana."


def announce(stage: Pretraining | SentenceTraining, corpus: Corpus, layout: Layout) -> dict[str, Any]:
    """Describe the run, and return its sizes. Call it before ZeRO-3 shares out the parameters."""
    networks = stage.model
    sizes = {
        "parameters": _count(networks) - (_count(networks.teacher) if networks.teacher else 0),
        "encoder_parameters": sum(tensor.numel() for tensor in networks.encoder_state().values()),
        "corpus_tokens": corpus.size,
    }
    encoder, generator = networks.blueprint.encoder, networks.blueprint.generator
    others = f"the {shape_of(generator)} generator and the heads" if networks.blueprint.findings else "its head"
    say(
        f"Encoder: {encoder.model_type}, {shape_of(encoder)}, {sizes['encoder_parameters']:,} parameters "
        f"({sizes['parameters']:,} with {others}).\n"
        f"{_recipe(stage)}\n"
        f"Running on {layout.describe()}."
    )
    if (rows := stage.rows) < stage.settings.batch_size:
        warn(f"The corpus fills only {rows:,} sequences, so each batch repeats some. Add text, or lower --batch-size.")
    return sizes


def _show_comparison(comparison: Mapping[str, Any], run: str) -> None:
    columns = ("before", "trained", "after") if comparison["worse"] else ("before", "after")
    rows = [[TITLES[name], *(_figure(comparison[when][name]) for when in columns)] for name in comparison["before"]]
    if rows:
        say(f"\n{table([['', *columns], *rows])}")
    (say if rows and not comparison["worse"] else warn)(outcome(comparison))
    if comparison["worse"]:
        say(f"Try a lower --lr, or fewer --steps. `multicourse export {run}` writes the weights as they were trained.")
    elif rows and CHECK not in comparison["before"]:
        say("That does not show that your task gains. To see whether it does, give --check a small labelled file.")


def _show_teacher(teacher: Mapping[str, Any]) -> None:
    styles = {"weights": ("weights", ",.0f"), "speed": ("relative speed", ".1f"), CHECK: (TITLES[CHECK], ".3f")}
    figures = teacher["comparison"].items()
    rows = [[styles[name][0], *(format(value, styles[name][1]) for value in both)] for name, both in figures]
    say(f"\n{table([['', 'this encoder', teacher['name']], *rows])}")


def _show_courses(summary: dict[str, Any], curriculum: Curriculum) -> None:
    figures = summary["eval"]
    say(f"\n{'held-out':<10}{'AUC':>7}{'precision':>11}{'recall':>8}{'tampered':>10}{'generator loss':>16}")
    for course in curriculum.courses:
        auc, precision, recall, rate = (
            _figure(figures.get(f"{course.name}/{score}")) for score in ("auc", "precision", "recall", "positive_rate")
        )
        loss = _figure(figures.get(f"loss/{course.generator_loss}"))
        say(f"{course.name:<10}{auc:>7}{precision:>11}{recall:>8}{rate:>10}{loss:>16}")
    say(f"Token frequencies alone would give the generator a loss of {summary['unigram_entropy']:.3f}.")
    if figures.get(SCORE) is not None:
        say(
            f"At matching halves of a text, it scores {figures[SCORE]:.3f}, and random vectors {figures[BASELINE]:.3f}."
        )
    aucs = [auc for name, auc in figures.items() if name.endswith("/auc") and auc is not None]
    if aucs and max(aucs) < CHANCE:
        warn("Detection is still at chance, which is an AUC of 0.5. Train for longer, or with a lower --lr.")
    if complaint := forgetting(figures):
        warn(complaint)


def conclude(summary: dict[str, Any], curriculum: Curriculum, corpus: Corpus) -> None:
    figures, run = summary["eval"], Path(summary["out"])
    program, folder = _program("multicourse"), shlex.quote(str(run))
    if curriculum.predicts_tokens:
        _show_courses(summary, curriculum)
    if "comparison" in summary:
        _show_comparison(summary["comparison"], folder)
    elif CHECK_SCORE in figures:
        (say if figures[CHECK_SCORE] > figures[CHECK_START] else warn)(check_progress(figures))
    else:
        say(f"{describe_skills(figures, summary['unigram_entropy'])} To follow your own task too, use --check.")

    if "teacher" in summary:
        _show_teacher(summary["teacher"])

    say(f"\nThe encoder is in {run / 'encoder'}, for transformers' AutoModel.from_pretrained.")
    if corpus.is_demo:
        say("It learned from the demo corpus, Python's own documentation: enough to show the method, and no more.")
    say("Next:")
    if not curriculum.has_one_network:
        sentence = EXAMPLE if corpus.is_demo else "A SENTENCE WITH A MISTAKE"
        say(f"  {program} detect --model {folder} {shlex.quote(sentence)}")
    say(f"  {program} finetune --model {folder} --train YOUR_LABELLED_FILE")
    say(f"  {_program('tensorboard')} --logdir {folder}")
    if corpus.is_demo:
        say(f"  {program} pretrain --corpus YOUR_TEXT_FOLDER --train-minutes 30")


def conclude_ingredients(summary: dict[str, Any]) -> None:
    finished, out = summary["ingredients"], shlex.quote(summary["out"])
    if finished:
        names = [name for name in next(iter(finished.values()))["eval"] if name.endswith(("/auc", "/mlm"))]
        rows = [[name, *(_figure(run["eval"][key]) for key in names)] for name, run in finished.items()]
        say(f"\n{table([['held-out', *names], *rows])}")
        say("Each faced its own generator, so these do not rank them. `soup --corpus` gives all the same test.")
    if summary["finished"]:
        say(f"Next:\n  {_program('multicourse')} soup {out} --method greedy --out YOUR_SOUP")
    else:
        say(
            f"{len(summary['unfinished'])} of {len(summary['unfinished']) + len(finished)} ingredients are not "
            f"finished. Unless other jobs are at them, run the same command with --out {out}"
        )


def _recipe(stage: Pretraining | SentenceTraining) -> str:
    """The recipe's name, and what it came to once the user's options were applied."""
    settings, weights = stage.settings, stage.loss_weights
    if "discriminator" in stage.model.blueprint.inherited:
        start = "trained weights"
    else:
        start = "word vectors" if settings.start_at_word_vectors else "random weights"
    losses = ", ".join(name if weight == 1 else f"{name} x {weight:g}" for name, weight in weights.items())
    length = f"{settings.train_minutes:g} minutes" if settings.train_minutes else f"{settings.steps:,} steps"
    schedule = f", with the {settings.schedule} schedule" if stage.model.blueprint.findings else ""
    return (
        f"Recipe: {settings.recipe}{schedule}, starting from {start}. "
        f"{length} in batches of {settings.batch_size:,} x {settings.seq_len} tokens, learning rate {settings.lr:g}.\n"
        f"Losses: {losses}."
    )


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _program(name: str) -> str:
    """How to call one of this environment's programs, whether or not the environment is activated."""
    path = Path(sys.executable).with_name(name)
    if shutil.which(name) == str(path) or not path.exists():
        return name
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
