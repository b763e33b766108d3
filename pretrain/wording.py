"""What a pretraining run's figures are called and what they mean, for the terminal and the report. Imports no torch."""

from collections.abc import Mapping
from typing import Any

GUESSING, CHANCE, LEARNED = 0.51, 0.53, 0.6  # AUC. A weak run that still learns can stay near 0.54
WINDOW = 10  # logged steps, over which a noisy figure is averaged
FORGETFUL = 2 / 3  # of the baseline. See docs/pretraining.md

SCORE, BASELINE = "matching/encoder", "matching/random_vectors"
CHECK_SCORE, CHECK_START = "check/score", "check/start"
CHECK, MASKED_LOSS, MATCHING, KEPT = "check", "masked_loss", "matching", "neighbours_kept"
TITLES = {
    CHECK: "score on --check",
    MASKED_LOSS: "held-out loss at masks",
    MATCHING: "matching of held-out halves",
    KEPT: "share of neighbours kept",
}


def forgetting(evaluation: Mapping[str, float | None]) -> str | None:
    score, baseline = evaluation.get(SCORE), evaluation.get(BASELINE)
    if score is None or baseline is None or score >= FORGETFUL * baseline:
        return None
    return (
        f"The encoder keeps little of which words it reads: at matching halves of a text it scores {score:.2f}, and "
        f"random word vectors {baseline:.2f}. It may fine-tune worse than random weights. Train for longer, "
        "lower --lr, and keep clm among the --auxiliary-losses."
    )


def check_progress(figures: Mapping[str, Any]) -> str:
    return f"On --check, the frozen encoder has gone from {figures[CHECK_START]:.3f} to {figures[CHECK_SCORE]:.3f}."


def outcome(comparison: Mapping[str, Any]) -> str:
    """What a run with --init-from has exported, and why."""
    if not comparison["before"]:
        return "Too little text is held out to compare the encoder with its start. Add text, or give --check."
    if not comparison["worse"]:
        return "By all that was measured, the encoder is no worse than its start."
    titles = " and ".join(TITLES[name] for name in comparison["worse"])
    worse = f"As trained, the encoder is worse than its start by its {titles}."
    if comparison["worse"] == [KEPT]:
        worse = "As trained, the encoder has changed too many neighbours, and no --check shows that this is a gain."
    if comparison["share"]:
        return f"{worse} The export is a blend that keeps {comparison['share']:.0%} of the change, and passes."
    return f"{worse} No blend passes either, so the export has the starting weights: this run gained nothing."


def describe_skills(figures: Mapping[str, Any], unigram_entropy: float) -> str:
    """Random weights detect at chance, and at best fill masks by token frequencies."""
    skills = {}
    if aucs := [auc for name, auc in figures.items() if name.endswith("/auc") and auc is not None]:
        skills["detecting corruptions"] = max(aucs) >= LEARNED
    if (loss := figures.get("loss/mlm")) is not None:
        skills["filling masks"] = loss < unigram_entropy
    gained = " and ".join(name for name, is_better in skills.items() if is_better)
    lacking = " or ".join(name for name, is_better in skills.items() if not is_better)
    if not gained:
        return "The run is not yet clearly better than its start. Train for longer, or on more text."
    return f"The run is better than its start at {gained}{f', but not yet at {lacking}' if lacking else ''}."
