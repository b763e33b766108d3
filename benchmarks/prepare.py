"""Time `multicourse prepare` on one and on ten copies of a corpus, beside the bare tokenizer.

    python benchmarks/prepare.py CORPUS_FOLDER

Times and peak memory are those of the whole command, from the start of Python to its exit.
"""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from experiments import bare_parser, measured, print_table
from tokenizers import Encoding, Tokenizer

from multicourse.pretrain.corpus.plaintext import pieces
from multicourse.pretrain.corpus.readers import Reader
from multicourse.pretrain.corpus.settings import CorpusSettings
from multicourse.pretrain.corpus.sources import RawSource, find_sources

TEXT_LENGTHS = (1 << 10, 1 << 15)
BATCH_CHARACTERS = (1 << 18, 1 << 22)
TRIAL_CHARACTERS = 1 << 23


@dataclass(frozen=True)
class Run:
    name: str
    tokens: int
    seconds: float
    peak_megabytes: float | None = None


def time_prepare(name: str, corpus: Path, tokenizer: str, out: Path) -> Run:
    options = "--corpus", corpus, "--tokenizer", tokenizer, "--out", out
    output, seconds, peak_bytes = measured(sys.executable, "-m", "multicourse", "prepare", "--json", *options)
    return Run(name, json.loads(output)["tokens"], seconds, peak_bytes / 1e6)


def time_bare_tokenizer(corpus: Path, tokenizer_file: Path) -> Run:
    """The fastest of several ways to encode text that is already in memory, with the ids thrown away."""
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    settings = CorpusSettings(corpus=[str(corpus)])
    (source,) = find_sources(settings)
    assert isinstance(source, RawSource), "give raw text, not a prepared corpus"
    parts = [part for origin in source.inputs for part in Reader(origin, settings).parts()]
    texts = {length: [piece.text for piece in pieces(parts, length)] for length in TEXT_LENGTHS}

    def encode_all(encode: Callable[..., list[Encoding]], length: int, batch_characters: int, *, trial: bool) -> Run:
        characters = sum(map(len, texts[length]))
        chosen = texts[length][:: 1 + characters // TRIAL_CHARACTERS] if trial else texts[length]
        batch = max(batch_characters * len(texts[length]) // characters, 1)
        started, tokens = time.perf_counter(), 0
        for start in range(0, len(chosen), batch):
            tokens += sum(map(len, encode(chosen[start : start + batch], add_special_tokens=False)))
        return Run("bare tokenizer, 1 copy", tokens, time.perf_counter() - started)

    ways = product((tokenizer.encode_batch, tokenizer.encode_batch_fast), TEXT_LENGTHS, BATCH_CHARACTERS)
    return encode_all(*max(ways, key=lambda way: rate(encode_all(*way, trial=True))), trial=False)


def rate(run: Run) -> float:
    return run.tokens / run.seconds


def print_runs(runs: Sequence[Run], bare: Run) -> None:
    rows = []
    for run in (bare, *runs):
        peak = f"{run.peak_megabytes:,.0f}" if run.peak_megabytes else ""
        speeds = f"{rate(run):,.0f}", f"{rate(run) / rate(bare):.0%}"
        rows.append([run.name, f"{run.tokens:,}", f"{run.seconds:.1f}", peak, *speeds])
    print_table(["Run", "Tokens", "Seconds", "Peak memory, MB", "Tokens a second", "Share of the bare rate"], rows)


def main() -> None:
    parser = bare_parser(__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of raw text")
    parser.add_argument("--copies", type=int, default=10, help="how many copies make the large corpus")
    arguments = parser.parse_args()
    corpus, copies = arguments.corpus, arguments.copies
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for copy in range(copies):
            shutil.copytree(corpus, scratch / "copies" / str(copy))
        trained = scratch / "trained"
        runs = [
            time_prepare("1 copy, training the tokenizer too", corpus, "train", trained),
            time_prepare("1 copy", corpus, str(trained), scratch / "one"),
            time_prepare(f"{copies} copies", scratch / "copies", str(trained), scratch / "many"),
        ]
        # Last, because a child's peak memory starts from its parent's.
        print_runs(runs, time_bare_tokenizer(corpus, trained / "tokenizer.json"))


if __name__ == "__main__":
    main()
