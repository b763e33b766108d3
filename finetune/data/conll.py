"""Files with a word on each line and a blank line between sentences."""

import re
from collections.abc import Iterator

from multicourse.io.records import Record
from multicourse.io.text import BadLineError, BadLineHandler, InputFile, is_unicode

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
TAGGED_WORD = re.compile(r"\S+(?:[ \t]\S+){0,9}?[ \t]+(?:O|[BIESLU]-\S+)\s*")
COMMENT = re.compile(r"-DOCSTART-|# ?[\w .]+ = |# new(?:doc|par)")
HEADER = re.compile(r"(?:token|word)s?\s+(?:\w+\s+)*(?:tag|label|ner)s?\s*", re.IGNORECASE)


def looks_like_conll(file: InputFile) -> bool:
    lines = [line for line in file.head_lines if line.strip() and not COMMENT.match(line)]
    tagged = sum(1 for line in lines if TAGGED_WORD.fullmatch(line))
    return file.suffix in SUFFIXES or (tagged > 0 and tagged >= min(0.9 * len(lines), len(lines) - 1))


def conll_records(file: InputFile, on_bad_line: BadLineHandler) -> Iterator[Record]:
    """The word is the first field and the tag the last. Of CoNLL-U, they are FORM and UPOS."""
    width = 0
    for sentence in _sentences(file, on_bad_line):
        width = width or len(sentence[0][1])
        if odd := [(number, fields) for number, fields in sentence if len(fields) != width]:
            number, fields = odd[0]
            on_bad_line(BadLineError(file.place(number), f"has {len(fields)} fields, and the first word {width}"))
        elif not all(is_unicode(field) for _, fields in sentence for field in fields):
            on_bad_line(BadLineError(file.place(sentence[0][0]), file.encoding_fault()))
        else:
            rows = [fields for _, fields in sentence]
            if width == 10 and rows[0][0][:1].isdigit():
                rows = [[fields[1], fields[3]] for fields in rows if fields[0].isdigit()]
            tags = {"tags": [fields[-1] for fields in rows]} if width > 1 else {}
            yield Record(sentence[0][0], {"tokens": [fields[0] for fields in rows], **tags})


def _sentences(file: InputFile, on_bad_line: BadLineHandler) -> Iterator[list[tuple[int, list[str]]]]:
    sentence: list[tuple[int, list[str]]] = []
    for number, line in file.lines(on_bad_line):
        if COMMENT.match(line) or (number == 1 and HEADER.fullmatch(line)):
            continue
        if line.strip():
            fields = line.strip(" \t\n").split("\t") if "\t" in line.strip() else line.split()
            sentence.append((number, [field.strip() for field in fields]))
        elif sentence:
            yield sentence
            sentence = []
    if sentence:
        yield sentence
