"""A saved SetFit model's accuracy and times, for serving.py. It runs in an environment of its own, and prints JSON.

python benchmarks/serving_setfit.py MODEL TEST
"""

import json
import sys
from pathlib import Path

import setfit
from serving import ROUNDS, accuracy, one_round, read


def main(folder: str, test: str) -> None:
    model, (texts, labels) = setfit.SetFitModel.from_pretrained(folder), read(Path(test))
    print(
        json.dumps([accuracy(model.predict, texts, labels), [one_round(model.predict, texts) for _ in range(ROUNDS)]])
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
