"""The options that say what to read and how to tokenize it. Imports nothing heavy, so `--help` is quick."""

from typing import Literal

from pydantic import Field, PositiveFloat

from multicourse.config.settings import CommaList, Encoding, Location, Settings, Several

TRAIN = "train"
TOKENIZER_RECIPE = {"tokenizer_kind", "vocab_size", "cased", "strip_accents"}  # the options of one that is trained

DocumentUnit = Literal["auto", "line", "paragraph", "file"]
TokenizerKind = Literal["wordpiece", "bpe", "unigram"]


class CorpusSettings(Settings):
    """The corpus and its tokenizer."""

    corpus: Several[Location] = []
    """The sources of text: files, folders, quoted globs, hub data sets (NAME[@REVISION][:CONFIG[:SPLIT]]) or prepared
    corpora. Without any, the demo corpus."""
    corpus_weights: CommaList[PositiveFloat] = []
    """Each source's share of the training sequences, such as 3,1. Without them, shares follow the sources' sizes."""
    document: DocumentUnit = "auto"
    """What one document is in plain text. auto decides for each file, and reports what it chose."""
    text_field: CommaList[str] = []
    """The column or JSON key that holds the text. Several are joined, such as title,body. Without it, `text`."""
    encoding: Encoding | None = None
    """The encoding of text files that are not Unicode, such as cp1252."""
    skip_bad_lines: bool = False
    """Skip and count lines that cannot be read, where otherwise the first is an error."""
    streaming: bool = False
    """Read hub data sets as they arrive, without keeping a copy of their files."""
    max_tokens: int | None = Field(default=None, ge=2)
    """Read only this many tokens from the start of each source. With --streaming, the rest is never fetched."""
    held_out_share: float | None = Field(default=None, gt=0, le=0.2)
    """The share of tokens kept for evaluation. Without it 1%, raised for small corpora and lowered for huge ones."""
    tokenizer: Location | None = None
    """A hub name, a folder, a tokenizer file, or `train`. Without it, a prepared corpus's own, or else `train`."""
    tokenizer_kind: TokenizerKind | None = None
    """The kind of tokenizer to train. Without it, wordpiece for text in the letters a to z, and otherwise unigram."""
    vocab_size: int = Field(default=8192, ge=32, le=1_000_000)
    """The most tokens that a trained tokenizer may have. On a GPU, the default grows with a corpus of over 20 MB."""
    cased: bool = False
    """Train a tokenizer that tells capitals from small letters."""
    strip_accents: bool = False
    """Train a tokenizer that drops accents and other combining marks."""


class PrepareSettings(CorpusSettings):
    """The output."""

    out: Location | None = None
    """The folder to write. Without it, a new one under runs/."""
    overwrite: bool = False
    """Replace a prepared corpus that is already in --out."""

    @property
    def unresolved(self) -> list[str]:
        return [] if "vocab_size" in self.stated else ["vocab_size"]
