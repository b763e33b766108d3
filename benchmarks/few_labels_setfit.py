"""SetFit on one pair of CSV files, for few_labels.py. It runs in an environment of its own, and prints JSON.

python benchmarks/few_labels_setfit.py MODEL TRAIN TEST SEED OUT
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

import setfit
from datasets import Dataset

# As in SetFit's paper. The library's default takes every pair of rows, which for 640 rows is 16 times as many.
PAIRS_PER_ROW = 20
HEAD = {"C": 30}  # the best on HWU64's valid file, a point above the library's default


def read(path: str) -> dict[str, list[str]]:
    with Path(path).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return {name: [row[name] for row in rows] for name in ("text", "label")}


def main(model_name: str, train: str, test: str, seed: str, out: str) -> None:
    model, rows = setfit.SetFitModel.from_pretrained(model_name, head_params=HEAD), read(test)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = setfit.TrainingArguments(
            scratch, num_iterations=PAIRS_PER_ROW, seed=int(seed), save_strategy="no", report_to="none"
        )
        setfit.Trainer(model, arguments, train_dataset=Dataset.from_dict(read(train))).train()
    model.save_pretrained(out)
    right = sum(guess == label for guess, label in zip(model.predict(rows["text"]), rows["label"], strict=True))
    print(json.dumps({"version": setfit.__version__, "test": {"metrics": {"accuracy": right / len(rows["text"])}}}))


if __name__ == "__main__":
    main(*sys.argv[1:])
