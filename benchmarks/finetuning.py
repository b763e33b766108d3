"""Time fine-tuning and prediction on a GLUE task beside transformers' Trainer, and compare their accuracy.

    python benchmarks/finetuning.py GLUE_FOLDER

All get the same rows, batch size, length limit and precision, and are scored at their last step. They also get the same
rate and schedule, unless each keeps its usual ones. They take turns, each in its own process, with one seed a round.
Training is timed after two steps of warm-up. Prediction is timed from text to labels.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from experiments import bare_parser, median_and_range, print_table
from workers import worker_pool

OURS = "multicourse"
TRAINERS = {"Trainer": "random", "Trainer, grouped by length": "group_by_length"}
LABELS = {"mnli": ["entailment", "neutral", "contradiction"], "mrpc": ["not_equivalent", "equivalent"]}
COLUMNS = "sentence1", "sentence2"
USUAL = {"learning_rate": 2e-5}  # of transformers' own GLUE example, which has no warm-up and no weight decay
BATCH_SIZE, SEQ_LEN, RATE, WARM_UP_STEPS = 32, 128, 1e-4, 2


class Turn(NamedTuple):
    trained: float  # examples a second
    predicted: float
    accuracy: float


def read_rows(options: argparse.Namespace) -> tuple[list[Any], list[Any]]:
    from multicourse import FinetuneSettings
    from multicourse.console import hushed
    from multicourse.finetune.data.training_data import read_training_data

    def plain(rows: Any) -> list[dict[str, str]]:
        return [dict(zip(COLUMNS, row.texts, strict=True)) | {"label": row.target} for row in rows]

    with hushed():
        data = read_training_data(
            FinetuneSettings.load(model="unused", task=options.task, data=options.glue), options.task
        )
    return plain(data.train), plain(data.dev["dev"])


def take_turn(name: str, seed: int, options: argparse.Namespace) -> Turn:
    train, dev = read_rows(options)
    dev = random.Random(0).sample(dev, min(options.dev_rows, len(dev)))
    steps = options.steps or options.epochs * -(-len(train) // BATCH_SIZE)
    with tempfile.TemporaryDirectory() as scratch:
        if name == OURS:
            return our_turn(train, dev, steps, seed, options, Path(scratch))
        return trainers_turn(train, dev, steps, seed, options, scratch, TRAINERS[name])


def our_turn(train: list[Any], dev: list[Any], steps: int, seed: int, options: Any, scratch: Path) -> Turn:
    import multicourse

    # The run's own dev set is a token one, since a single evaluation leaves nothing to choose.
    files = {name: scratch / f"{name}.jsonl" for name in ("train", "token", "dev", "out")}
    for name, rows in (("train", train), ("token", dev[:4]), ("dev", dev)):
        files[name].write_text("".join(json.dumps(row) + "\n" for row in rows))
    shared = {"task": options.task, "batch_size": BATCH_SIZE, "seq_len": SEQ_LEN, "precision": options.precision}
    data = {"train": files["train"], "dev": files["token"], "out": scratch / "run"}
    recipe = {"model": options.model, "steps": steps, "eval_every": steps, "seed": seed}
    recipe |= {} if options.usual_rates else {"lr": RATE, "layer_decay": 1}
    run = multicourse.finetune_model(multicourse.FinetuneSettings.load(**shared, **data, **recipe, recipe="plain"))
    predicting = multicourse.PredictSettings.load(**shared, model=run["out"], input=files["dev"], out=files["out"])
    predicted = multicourse.predict_file(predicting)
    scoring = multicourse.ScoreSettings.load(task=options.task, data=files["dev"], predictions=files["out"])
    accuracy = multicourse.score_predictions(scoring)["metrics"]["accuracy"]
    examples = steps * len(train) / -(-len(train) // BATCH_SIZE)
    return Turn(run["tokens_per_second"] * examples / run["tokens"], predicted["examples_per_second"], accuracy)


def trainers_turn(
    train: list[Any], dev: list[Any], steps: int, seed: int, options: Any, scratch: str, sampling: str
) -> Turn:
    import torch
    import transformers

    from multicourse.train.hardware import emulated_matmul, local_device

    transformers.logging.set_verbosity_error()
    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    labels = LABELS[options.task]
    # On a GPU it would otherwise fetch kernels from the hub.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=len(labels), use_kernels=False
    )

    def encoded(rows: list[Any]) -> list[dict[str, Any]]:
        texts = ([row[column] for row in rows] for column in COLUMNS)
        inputs = tokenizer(*texts, truncation=True, max_length=SEQ_LEN)
        return [
            {name: inputs[name][at] for name in inputs} | {"label": labels.index(row["label"])}
            for at, row in enumerate(rows)
        ]

    step_ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            step_ends.append(time.perf_counter())

    arguments = transformers.TrainingArguments(
        scratch,
        max_steps=steps,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        **USUAL if options.usual_rates else {"learning_rate": RATE, "warmup_steps": 0.1, "weight_decay": 0.01},
        bf16=options.precision == "bf16",
        use_cpu=not torch.cuda.is_available(),
        train_sampling_strategy=sampling,
        seed=seed,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=encoded(train), processing_class=tokenizer, callbacks=[Clock()]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    # On a CPU without bf16 instructions, the baselines get our stand-in for them too.
    with emulated_matmul(options.precision, local_device()):
        trainer.train()
        started = time.perf_counter()
        output = trainer.predict(encoded(dev))
        predicted = len(dev) / (time.perf_counter() - started)
    trained = BATCH_SIZE * (steps - WARM_UP_STEPS) / (step_ends[-1] - step_ends[WARM_UP_STEPS - 1])
    return Turn(trained, predicted, float((output.predictions.argmax(-1) == output.label_ids).mean()))


def print_turns(turns: dict[str, list[Turn]]) -> None:
    rows = []
    for name, rounds in turns.items():
        cells = [name]
        for column in (0, 1):
            ratios = [ours[column] / theirs[column] for ours, theirs in zip(turns[OURS], rounds, strict=True)]
            speed_up = "" if name == OURS else median_and_range(ratios, ".2f")
            cells += [f"{statistics.median(turn[column] for turn in rounds):.1f}", speed_up]
        rows.append([*cells, median_and_range((turn.accuracy for turn in rounds), ".3f")])
    print_table(["", "Trained a second", "Our speed-up", "Predicted a second", "Our speed-up", "Accuracy"], rows)


def main() -> None:
    parser = bare_parser(__doc__)
    parser.add_argument("glue", type=Path, help="the folder that holds the tasks")
    parser.add_argument("--task", choices=LABELS, default="mnli")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--steps", type=int, help="in place of --epochs")
    parser.add_argument("--usual-rates", action="store_true", help="each keeps its own rate and schedule")
    parser.add_argument("--dev-rows", type=int, default=2000, help="a seeded sample of the dev set")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="one round for each")
    parser.add_argument("--plain-only", action="store_true", help="leave out the Trainer that groups by length")
    options = parser.parse_args()

    turns: dict[str, list[Turn]] = {name: [] for name in (OURS, *list(TRAINERS)[: 1 if options.plain_only else None])}
    with ExitStack() as stack:
        pools = {name: stack.enter_context(worker_pool()) for name in turns}
        for seed in options.seeds:
            for name, rounds in turns.items():
                rounds.append(pools[name].submit(take_turn, name, seed, options).result())
                print(name, seed, rounds[-1], file=sys.stderr)
    print_turns(turns)


if __name__ == "__main__":
    main()
