"""What int8 costs: each model's export beside the model itself, on texts that the export has never seen.

    python benchmarks/serving_int8.py --out runs/int8 --texts sentences.txt --models FacebookAI/roberta-base
    python benchmarks/serving_int8.py --out runs/int8 --data dev.tsv --models runs/stsb
    python benchmarks/serving_int8.py --out runs/int8 --data test.csv --train train.csv --models FacebookAI/roberta-base

An encoder gets the cosine between the two vectors of each of --texts. A task model gets its scores on --data. So does
an encoder, through a logistic regression that is fitted to the original's vectors of --train. OUT keeps the exports.
"""

import json
from pathlib import Path

import numpy as np
from experiments import bare_parser, print_table
from serving import read

from multicourse import EvaluateSettings, ExportSettings, evaluate_model, export_checkpoint, load_predictor


def vectors(model: str, texts: list[str]) -> np.ndarray:
    return np.array([row["vector"] for row in load_predictor(model)(texts)])


def cosines(models: list[str], texts: list[str]) -> list[str]:
    """Some encoders give all texts much the same vector, so the cosine is also taken without the vectors' mean."""
    original, export = (vectors(model, texts) for model in models)

    def between(one: np.ndarray, other: np.ndarray) -> np.ndarray:
        return (one * other).sum(1) / np.linalg.norm(one, axis=1) / np.linalg.norm(other, axis=1)

    plain, centred = between(original, export), between(original - original.mean(0), export - original.mean(0))
    return [f"{figure:.4f}" for figure in (plain.mean(), plain.min(), centred.mean())]


def scores(models: list[str], data: str, sample: int | None) -> list[str]:
    results = [evaluate_model(EvaluateSettings(model=own, data=data, sample=sample)) for own in models]
    return [results[0]["metric"], *(f"{100 * result['metrics'][result['metric']]:.2f}" for result in results)]


def scores_of_a_head(models: list[str], train: Path, data: Path) -> list[str]:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    (known, answers), (texts, labels) = read(train), read(data)
    head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(vectors(models[0], known), answers)
    original, export = (head.predict(vectors(model, texts)) for model in models)
    right = (f"{100 * np.mean(guesses == labels):.2f}" for guesses in (original, export))
    return [f"accuracy ({np.mean(original == export):.1%} of answers equal)", *right]


def main() -> None:
    parser = bare_parser(__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--models", nargs="+", required=True)
    parser.add_argument("--sample", type=int, help="use only so many texts or rows")
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--texts", type=Path, help="a text on each line")
    inputs.add_argument("--data", help="a labelled file")
    parser.add_argument("--train", type=Path, help="a CSV file of text and label, as --data then is")
    options = parser.parse_args()

    rows = []
    for model in options.models:
        out = str(options.out / Path(model).name)
        if not (record := Path(f"{out}.json")).exists():
            record.write_text(json.dumps(export_checkpoint(ExportSettings(run=model, format="onnx-int8", out=out))))
        made = json.loads(record.read_text())
        if options.texts:
            figures = cosines([model, out], options.texts.read_text(encoding="utf-8").splitlines()[: options.sample])
        elif options.train:
            figures = scores_of_a_head([model, out], options.train, Path(options.data))
        else:
            figures = scores([model, out], options.data, options.sample)
        rows.append([model, f"{made['bytes'] / 1e6:.0f}", str(made["fp32_matrices"]), f"{made['error']:.1%}", *figures])
    measures = ["Mean cosine", "Lowest", "Centred"] if options.texts else ["Metric", "Original", "int8"]
    print_table(["Model", "MB", "Matrices in fp32", "Reported error", *measures], rows)


if __name__ == "__main__":
    main()
