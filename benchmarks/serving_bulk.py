"""Vectors for many texts: ours beside each of sentence-transformers' CPU backends, with each one's accuracy.

    python benchmarks/serving_bulk.py --out runs/bulk --texts short.txt long.txt \
        --onnx-python st-onnx/bin/python --openvino-python st-openvino/bin/python

Each of the library's backends needs an environment of its own, with sentence-transformers[onnx] or [openvino]. It
converts the model itself, for int8 in its own way for AVX2, and OpenVINO calibrates on the first --texts. Every
contender stays loaded in a process of its own, and they take turns in each round.
"""

import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

REFERENCE = "sentence-transformers, torch"


def encoder(model: str, backend: str, folder: str) -> Callable[[list[str]], Any]:
    if backend == "ours":
        from multicourse import load_predictor

        predictor = load_predictor(model)
        return lambda texts: [row["vector"] for row in predictor(texts)]
    import sentence_transformers as library

    own, options = Path(folder), {"backend": backend.removesuffix("-int8"), "device": "cpu"}
    if backend == "torch":
        return library.SentenceTransformer(model, **options).encode
    if not own.exists():
        (converted := library.SentenceTransformer(model, **options)).save(folder)
        if backend == "onnx-int8":
            library.export_dynamic_quantized_onnx_model(converted, "avx2", folder, file_suffix="int8")
        if backend == "openvino-int8":
            texts = {"dataset_name": str(own.parent / "calibration"), "dataset_config_name": "default"}
            texts |= {"dataset_split": "train", "column_name": "text"}
            library.export_static_quantized_openvino_model(converted, None, folder, file_suffix="int8", **texts)
    name = "onnx/model{}.onnx" if options["backend"] == "onnx" else "openvino/openvino_model{}.xml"
    file = name.format("_int8" if backend.endswith("int8") else "")
    return library.SentenceTransformer(folder, model_kwargs={"file_name": file}, **options).encode


def serve(model: str, backend: str, folder: str) -> None:
    """For each line of input, time one file of texts and save its vectors."""
    answers, sys.stdout = sys.stdout, sys.stderr
    encode = encoder(model, backend, folder)
    encode(["A first call is slow."])
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        source, target = json.loads(line)
        texts, started = Path(source).read_text(encoding="utf-8").splitlines(), time.perf_counter()
        vectors = encode(texts)
        speed = len(texts) / (time.perf_counter() - started)
        np.save(target, np.asarray(vectors))
        print(speed, file=answers, flush=True)


def main() -> None:
    from experiments import bare_parser, median_and_range, print_table

    from multicourse import ExportSettings, export_checkpoint

    parser = bare_parser(__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--texts", type=Path, nargs="+", required=True, help="files with a text on each line")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    for backend in ("torch", "onnx", "openvino"):
        parser.add_argument(f"--{backend}-python", default=sys.executable if backend == "torch" else None)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    for form in ("onnx", "onnx-int8"):
        if not (options.out / form).exists():
            export_checkpoint(ExportSettings(run=options.model, format=form, out=options.out / form))
    (options.out / "calibration").mkdir(exist_ok=True)
    shutil.copyfile(options.texts[0], options.out / "calibration/train.txt")
    contenders = {
        f"sentence-transformers, {backend}": (
            getattr(options, f"{backend.removesuffix('-int8')}_python"),
            *(options.model, backend, options.out / f"their-{backend}"),
        )
        for backend in ("torch", "onnx", "onnx-int8", "openvino", "openvino-int8")
    }
    contenders |= {f"ours, {form}": (sys.executable, options.out / form, "ours", "") for form in ("onnx", "onnx-int8")}
    workers: dict[str, Any] = {
        name: subprocess.Popen(
            [python, __file__, "serve", *words], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        for name, (python, *words) in contenders.items()
        if python
    }
    workers = {name: worker for name, worker in workers.items() if worker.stdout.readline()}  # those that could load
    for texts in options.texts:
        speeds, vectors = {name: list[float]() for name in workers}, {}
        for _ in range(options.rounds):
            for name, worker in workers.items():
                print(json.dumps([str(texts), str(options.out / "vectors.npy")]), file=worker.stdin, flush=True)
                speeds[name].append(float(worker.stdout.readline()))
                vectors[name] = np.load(options.out / "vectors.npy")
                vectors[name] /= np.linalg.norm(vectors[name], axis=1, keepdims=True)
        rows = []
        for name, own in speeds.items():
            ratio = statistics.median(np.divide(own, speeds[REFERENCE]))
            cosine = (vectors[name] * vectors[REFERENCE]).sum(1).mean()
            rows.append([name, median_and_range(own, ".0f"), f"{ratio:.2f}", f"{cosine:.4f}"])
        print_table([texts.name, "Texts a second", "Times PyTorch's", "Cosine with PyTorch's"], rows)
    for worker in workers.values():
        worker.communicate()


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["serve"] else main()
