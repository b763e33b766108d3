"""Rapid learning or feature reuse? What MAML's inner loop does to an encoder, early in meta-training and at its end.

    python benchmarks/reuse.py CLINC150/data_full.json --out runs/reuse

"Early" is a short run with its own schedule.
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from episodes import meta_settings
from experiments import Job, finished, parser_for, print_table, results_of, spread

import multicourse
from multicourse.models.loading import load_any_config


def measure(steps: int, seed: int, options: argparse.Namespace) -> dict[str, list[float]]:
    run = {"lr": options.lr, "seed": seed, "out": options.out / f"maml-{options.shots}-{seed}"}
    settings = meta_settings("maml", options.shots, options, **run, steps=options.steps, episodes=50)
    if steps != options.steps:
        settings = settings.replace(steps=steps, eval_every=steps, out=f"{settings.out}-early")
    model = finished(multicourse.train_meta(settings))["out"]
    shared: dict[str, Any] = {"data": options.data, "shots": options.shots, "seed": seed, "precision": "fp32"}
    scoring = multicourse.FewshotSettings.load(**shared, model=model, method="maml", episodes=options.episodes)
    accuracies = [
        multicourse.learn_fewshot(scoring.replace(freeze=layers))["accuracy"] for layers in freezings(options)
    ]
    result = multicourse.compare_layers(multicourse.SimilaritySettings.load(**shared, models=model))
    lines = [*result["layers"], result["head"]]
    return {"accuracy": accuracies} | {name: [line[name] for line in lines] for name in ("cca", "cka", "shuffled_cca")}


def freezings(options: argparse.Namespace) -> list[list[str]]:
    layers = range(1, load_any_config(options.model).num_hidden_layers + 1)
    return [[], ["embeddings"], *(["embeddings", f"1-{top}"] for top in layers)]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("data", type=Path, help="a labelled file with many classes")
    parser.add_argument("--shots", type=int, default=1)
    parser.add_argument("--early", type=int, default=10, help="outer steps of the short run")
    parser.add_argument("--steps", type=int, default=150, help="those of the whole run")
    parser.add_argument("--lr", type=float, default=1e-3, help="the outer rate")
    parser.add_argument("--episodes", type=int, default=100, help="to score on, for each seed")
    options = parser.parse_args()

    lengths = options.early, options.steps
    names = {(steps, seed): f"reuse-{options.shots}-{steps}-{seed}" for steps, seed in product(lengths, options.seeds)}
    results = results_of({name: Job(partial(measure, *run, options)) for run, name in names.items()}, options)

    def columns(score: str) -> list[list[tuple[float, ...]]]:
        by_length = ([results[names[steps, seed]][score] for seed in options.seeds] for steps in lengths)
        return [list(zip(*seeds, strict=True)) for seeds in by_length]

    titles = [f"{steps} steps" for steps in lengths]
    frozen = [",".join(layers) or "nothing" for layers in freezings(options)]
    rows = zip(frozen, *columns("accuracy"), strict=True)
    print_table(["Frozen", *titles], ([name, *map(spread, cells)] for name, *cells in rows))
    scores = ("cca", "cka", "shuffled_cca")
    layers = ["embeddings", *map(str, range(1, len(frozen) - 1)), "head"]
    rows = zip(layers, *(column for score in scores for column in columns(score)), strict=True)
    header = ["Layer", *(f"{score}, {title}" for score, title in product(scores, titles))]
    print_table(header, ([name, *map(spread, cells)] for name, *cells in rows))


if __name__ == "__main__":
    main()
