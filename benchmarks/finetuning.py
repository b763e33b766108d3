"""Time fine-tuning and prediction on MNLI beside transformers' Trainer, and compare their accuracy.

    python benchmarks/finetuning.py GLUE_FOLDER

All get the same rows, batch size, length limit, rate, schedule and precision; Trainer has no layer-wise decay, so
ours is off. They take turns, each in a process of its own, with one seed a round. Training is timed after two steps of
warm-up. Prediction is timed from text to labels.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from experiments import bare_parser, median_and_range, print_table
from workers import worker_pool

OURS = "multicourse"
TRAINERS = {"Trainer": "random", "Trainer, grouped by length": "group_by_length"}
LABELS = ["entailment", "neutral", "contradiction"]
BATCH_SIZE, SEQ_LEN, RATE, WARM_UP_STEPS = 32, 128, 1e-4, 2


class Turn(NamedTuple):
    trained: float  # examples a second
    predicted: float
    accuracy: float


def read_rows(path: Path) -> list[dict[str, str]]:
    header, *lines = (line.split("\t") for line in path.read_text(encoding="utf-8").rstrip("\n").split("\n"))
    first, second = header.index("sentence1"), header.index("sentence2")
    return [{"premise": line[first], "hypothesis": line[second], "label": line[-1]} for line in lines]


def take_turn(name: str, seed: int, options: argparse.Namespace) -> Turn:
    train, dev = (read_rows(options.glue / "MNLI" / file) for file in ("train.tsv", "dev_matched.tsv"))
    dev = random.Random(0).sample(dev, min(options.dev_rows, len(dev)))
    steps = options.steps or -(-len(train) // BATCH_SIZE)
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
    shared = {"task": "mnli", "batch_size": BATCH_SIZE, "seq_len": SEQ_LEN, "precision": options.precision}
    data = {"train": files["train"], "dev": files["token"], "out": scratch / "run"}
    recipe = {"model": options.model, "lr": RATE, "layer_decay": 1, "steps": steps, "eval_every": steps, "seed": seed}
    run = multicourse.finetune_model(multicourse.FinetuneSettings.load(**shared, **data, **recipe, recipe="plain"))
    predicting = multicourse.PredictSettings.load(**shared, model=run["out"], input=files["dev"], out=files["out"])
    predicted = multicourse.predict_file(predicting)
    scoring = multicourse.ScoreSettings.load(task="mnli", data=files["dev"], predictions=files["out"])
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
    model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=len(LABELS))

    def encoded(rows: list[Any]) -> list[dict[str, Any]]:
        texts = ([row[column] for row in rows] for column in ("premise", "hypothesis"))
        inputs = tokenizer(*texts, truncation=True, max_length=SEQ_LEN)
        return [
            {name: inputs[name][at] for name in inputs} | {"label": LABELS.index(row["label"])}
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
        learning_rate=RATE,
        warmup_steps=0.1,
        weight_decay=0.01,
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
    parser.add_argument("glue", type=Path, help="the folder that holds MNLI/")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--steps", type=int, help="without it, one epoch")
    parser.add_argument("--dev-rows", type=int, default=2000, help="a seeded sample of the matched dev set")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="one round for each")
    parser.add_argument("--plain-only", action="store_true", help="leave out the Trainer that groups by length")
    options = parser.parse_args()

    turns: dict[str, list[Turn]] = {name: [] for name in (OURS, *list(TRAINERS)[: 1 if options.plain_only else None])}
    with worker_pool(tasks_each=1) as pool:
        for seed in options.seeds:
            for name, rounds in turns.items():
                rounds.append(pool.submit(take_turn, name, seed, options).result())
                print(name, seed, rounds[-1], file=sys.stderr)
    print_turns(turns)


if __name__ == "__main__":
    main()
