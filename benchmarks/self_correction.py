"""What does self-correction do to the discriminator, under each reading of the paper?

    python benchmarks/self_correction.py CORPUS --out runs/self-correction

Each arm trains the demo's shape, and is scored on `rtd`. CORPUS is a prepared corpus.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
from experiments import Job, finished, parser_for, print_table, results_of, spread
from sklearn.metrics import roc_auc_score

import multicourse
from multicourse.pretrain.corpus.prepare import open_corpus
from multicourse.pretrain.model.blueprint import Blueprint
from multicourse.pretrain.model.networks import Networks
from multicourse.pretrain.stage import Pretraining
from multicourse.pretrain.step import discriminate, generate
from multicourse.runs.folder import RunFolder
from multicourse.train.engine import load_weights

# With disentangled embeddings, a loss of the discriminator leaves the generator, and so the task, as it is.
COMMON = {"recipe": "paper", "start_at_word_vectors": True, "sharing": "disentangled", "steps": 2000}
BOTH = {"courses": "rtd,std,re-rtd,re-std"}
ARMS: dict[str, dict[str, Any]] = {
    "rtd": {"courses": "rtd"},
    "re-generation": {"courses": "rtd,re-rtd", "skip_losses": "re-rtd"},
    "re-discrimination": {"courses": "rtd,re-rtd", "skip_losses": "re-mlm"},
    "lighter": {"courses": "rtd,re-rtd", "skip_losses": "re-mlm", "loss_weights": "re-rtd=10"},
    "rtd-std": {"courses": "rtd,std"},
    "corrected": BOTH,
    "shared-head": BOTH | {"shared_head": True},
    "moved": BOTH | {"swap_label": "moved"},
    "masked-swaps": BOTH | {"mask_swaps_again": True},
    "fewer-swaps": BOTH | {"swap_rate": 0.05},
}
SEQUENCES = 512


@torch.no_grad()
def scores(settings: multicourse.PretrainSettings) -> list[float]:
    """The AUC over all tokens and within sequences, and how far the second input raises the logits of original ones."""
    run = RunFolder(Path(str(settings.out)))
    networks = Networks(Blueprint.load(run.path))
    load_weights(networks, run.checkpoints.weights(settings.steps))
    batch = next(
        Pretraining(networks.eval(), open_corpus(settings).sources, settings).held_out_batches(SEQUENCES, 0, 1)
    )
    filled = generate(networks, batch).filled
    detected, group = discriminate(networks, batch, filled), batch.groups["rtd"]
    first, notebook, scored = detected.logits["rtd"], detected.notebooks["rtd"], batch.views["rtd"].scored
    put_right = group.text.with_ids(notebook.rediscrimination_input(filled["rtd"], group.original))
    rise = networks.heads.head_for("rtd")(networks.encode(put_right)) - first

    rows = [(labels[kept], logits[kept]) for labels, logits, kept in zip(notebook.tampered, first, scored, strict=True)]
    within = [roc_auc_score(labels, logits) for labels, logits in rows if labels.any() and not labels.all()]
    beside_caught = scored & ~notebook.tampered & notebook.caught.any(dim=1, keepdim=True)
    overall = roc_auc_score(notebook.tampered[scored], first[scored])
    return [overall, sum(within) / len(within), float(rise[beside_caught].mean())]


def trained_and_scored(arm: str, seed: int, options: argparse.Namespace) -> list[float]:
    place = {"corpus": options.corpus, "out": options.out / f"{arm}_{seed}", "eval_every": COMMON["steps"]}
    settings = multicourse.PretrainSettings.load(**COMMON, **ARMS[arm], **place, seed=seed)
    finished(multicourse.pretrain_encoder(settings))
    return scores(settings)


def main() -> None:
    parser = parser_for(__doc__, with_model=False)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    options = parser.parse_args()
    runs = [(arm, seed) for seed in options.seeds for arm in options.arms]
    results = results_of(
        {f"{arm}_{seed}": Job(partial(trained_and_scored, arm, seed, options)) for arm, seed in runs}, options
    )
    rows = []
    for arm in options.arms:
        overall, within, rise = zip(*(results[f"{arm}_{seed}"] for seed in options.seeds), strict=True)
        rows.append([arm, spread(overall), spread(within), f"{sum(rise) / len(rise):.2f}"])
    print_table(["Arm", "AUC", "AUC within a sequence", "Rise of the logits"], rows)


if __name__ == "__main__":
    main()
