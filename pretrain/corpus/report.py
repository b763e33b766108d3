"""Telling the user what was read, what was not, and how well the tokenizer suits the text."""

from typing import Any

from multicourse.console import say, warn
from multicourse.errors import InputError
from multicourse.pretrain.corpus.store import SIDES, Manifest, ReadingTally, SourceEntry

MOST_UNKNOWN = 0.01
MOST_TOKENS_PER_WORD = 3.0
SOURCES_NAMED = 3


def figures(manifest: Manifest, only: SourceEntry | None = None) -> dict[str, Any]:
    sources = [only] if only else manifest.sources
    whole_documents = ["train"] if manifest.cuts_documents else SIDES
    tokens = sum(sum(source.tokens.values()) for source in sources)
    return {
        "documents": sum(source.documents[side] for source in sources for side in whole_documents),
        "tokens": tokens,
        "held_out_documents": sum(source.documents["held_out"] for source in sources),
        "held_out_tokens": sum(source.tokens["held_out"] for source in sources),
        "tokens_per_word": tokens / max(sum(source.words for source in sources), 1),
        "unknown_rate": sum(source.unknown for source in sources) / tokens,
        "skipped": sum(source.tally.bad_lines for source in sources),
    }


def report(manifest: Manifest) -> None:
    total = figures(manifest)
    tally = sum((source.tally for source in manifest.sources), ReadingTally())
    if tally.layouts:
        layouts = (f"{layout} ({files:,} files)" if files > 1 else layout for layout, files in tally.layouts.items())
        say(f"Read as {', '.join(layouts)}.")
    say(
        f"{'Demo corpus' if manifest.is_demo else 'Corpus'}: {_count(total['documents'], 'document')}, "
        f"{total['tokens']:,} tokens ({total['held_out_tokens']:,} held out), "
        f"{total['tokens_per_word']:.2f} tokens per word, {total['unknown_rate']:.2%} unknown."
    )
    for omission in _omissions(tally):
        warn(omission)
    if manifest.cuts_documents:
        warn(
            "No whole document can be spared, so the end of each source's longest is held out. To split by document, "
            "pass --document paragraph, or give many files as one folder or one quoted glob."
        )
    misfits = [misfit for source in manifest.sources if (misfit := _misfit(manifest, source))]
    for misfit in misfits[:SOURCES_NAMED]:
        warn(f"{misfit} Choose one made for this language, or pass --tokenizer train with a larger --vocab-size.")
    if len(misfits) > SOURCES_NAMED:
        warn(f"It suits {_count(len(misfits) - SOURCES_NAMED, 'other source')} badly too.")


def no_text_error(source: str, tally: ReadingTally) -> InputError:
    return InputError(" ".join([f"--corpus {source} holds no text.", *_omissions(tally)]))


def _misfit(manifest: Manifest, source: SourceEntry) -> str | None:
    fit = figures(manifest, source)
    if fit["unknown_rate"] <= MOST_UNKNOWN and fit["tokens_per_word"] <= MOST_TOKENS_PER_WORD:
        return None
    return (
        f"The tokenizer suits {source.name} badly: {fit['tokens_per_word']:.1f} tokens per word, "
        f"{fit['unknown_rate']:.1%} unknown."
    )


def _omissions(tally: ReadingTally) -> list[str]:
    omissions = []
    if tally.bad_lines:
        omissions.append(f"Skipped {_count(tally.bad_lines, 'bad line')}: {' '.join(tally.first_bad_lines)}")
    if tally.empty_rows:
        omissions.append(f"Found no text in {_count(tally.empty_rows, 'row')}.")
    if tally.other_files:
        more = ", ..." if tally.other_files > len(tally.first_other_files) else "."
        omissions.append(
            f"Left out {_count(tally.other_files, 'file')} (hidden, about the data, or not text): "
            f"{', '.join(tally.first_other_files)}{more}"
        )
    return omissions


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
