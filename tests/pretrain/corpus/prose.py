"""Made-up text, and a way to see what a corpus holds."""

import random

from multicourse.pretrain.corpus.prepare import open_corpus, prepare_corpus
from multicourse.pretrain.corpus.settings import CorpusSettings, PrepareSettings

WORDS = "the a cook baker café river bread stone naïve sings walks finds under over quickly green old seven".split()  # noqa: SIM905


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(6, 30))).capitalize() + "." for _ in range(count)]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def write_vocabulary(path, words=WORDS):
    """One token for each word, so that a test can count tokens by itself."""
    return write_lines(path, ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "cafe", "naive", *words])


def prepare(corpus, out, **options):
    return prepare_corpus(PrepareSettings(corpus=corpus, out=out, **options))


def opened(corpus, model_tokenizer=None, **options):
    return open_corpus(CorpusSettings(corpus=corpus, **options), tokenizer=model_tokenizer)


def ids_of(documents):
    return [tuple(documents[index].tolist()) for index in range(len(documents))]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
