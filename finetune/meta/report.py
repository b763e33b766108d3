"""What `multitask`, `meta` and `fewshot` print for people."""

from pathlib import Path

from multicourse.console import printable
from multicourse.finetune.report import Result, print_suite, show_training


def show_encoder(summary: Result) -> None:
    if summary.get("dry_run") or not summary["finished"]:
        show_training(summary)
        return
    if "tasks" in summary:
        print_suite(summary)
        is_adapted = "algorithm" in summary
        print("Each task had its inner steps first." if is_adapted else "No task was fine-tuned on its own.")
        use = "`multicourse finetune`" + ", `evaluate` or `predict`" * (not is_adapted)
    else:
        print(f"{_accuracy(summary)} of the dev classes, which chose step {summary['best_step']:,}.")
        use = f"`multicourse fewshot`, which will score on the {len(summary['classes']['test']):,} unseen classes"
    print(printable(f"The encoder is in {Path(summary['out']) / 'model'}, for {use}."))


def show_fewshot(result: Result) -> None:
    if "accuracy" in result:
        print(f"{_accuracy(result)} of {result['classes']:,} classes, by {result['method']}.")
    else:
        made = f"A classifier of {len(result['labels']):,} classes, from {result['examples']:,} examples,"
        print(printable(f"{made} is in {Path(result['out']) / 'model'}, for `multicourse predict` or `evaluate`."))


def _accuracy(result: Result) -> str:
    interval = "" if result["ci95"] is None else f" +/- {result['ci95']:.4f} (95%)"
    episodes = f"{result['episodes']:,} {result['ways']}-way {result['shots']}-shot episodes"
    return f"Accuracy {result['accuracy']:.4f}{interval} on {episodes}"
