"""Train a model to answer or abstain, and score it on questions that had no part in choosing anything.

    python benchmarks/abstaining.py --train A.json MORE.json... --test B.json --out runs/abstaining

The last articles of the first training file choose the checkpoint and the no-answer threshold. That file should have
about the test set's share of unanswerable questions, as half of SQuAD 2.0's dev set has of the other half.
"""

import json
import tempfile
from pathlib import Path

from experiments import BERT_TINY, bare_parser

from multicourse import EvaluateSettings, FinetuneSettings, evaluate_model, finetune_model
from multicourse.finetune.report import show_scores

DEV_ARTICLES = 3


def main() -> None:
    parser = bare_parser(__doc__)
    parser.add_argument("--model", default=BERT_TINY)
    parser.add_argument("--train", type=Path, nargs="+", required=True)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()

    first, *others = options.train
    articles = json.loads(first.read_bytes())["data"]
    with tempfile.TemporaryDirectory() as scratch:
        train, dev = Path(scratch, "train.json"), Path(scratch, "dev.json")
        train.write_text(json.dumps({"data": articles[:-DEV_ARTICLES]}))
        dev.write_text(json.dumps({"data": articles[-DEV_ARTICLES:]}))
        finetune_model(
            FinetuneSettings.load(
                model=options.model, task="squad2", recipe="plain", train=[train, *others], dev=dev, out=options.out
            )
        )
    show_scores(evaluate_model(EvaluateSettings.load(model=options.out, task="squad2", data=options.test)))


if __name__ == "__main__":
    main()
