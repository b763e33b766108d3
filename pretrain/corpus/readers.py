"""Reading any input as a stream of documents, and keeping count of what was not read."""

import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from multicourse.console import counted
from multicourse.errors import InputError
from multicourse.finetune.data.conll import conll_records, looks_like_conll
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.kinds import tagging
from multicourse.finetune.task.entities import as_written
from multicourse.io.hub import HubDataSet, data_set_records
from multicourse.io.records import MissingColumnError, Record
from multicourse.io.tables import records, table_kind
from multicourse.io.text import BadLineError, InputFile, NotTextError, open_input
from multicourse.pretrain.corpus.demo import demo_documents
from multicourse.pretrain.corpus.plaintext import END, Parts, is_wikitext, text_parts, wikitext_parts
from multicourse.pretrain.corpus.settings import CorpusSettings
from multicourse.pretrain.corpus.sources import DataSet, Demo, File, Input
from multicourse.pretrain.corpus.store import ReadingTally

ROWS_BETWEEN_POSITIONS = 1024
MARKUP = (  # how it starts, its error, what it is, and what converts it
    (r"<mediawiki\b", InputError, "a wiki dump", "wikiextractor"),
    (r"WARC/\d\.\d+\s+WARC-", InputError, "a web archive", "datatrove or warcio"),
    (r"(?:<!--.*?-->\s*)?<(?:!doctype\s+html|html)\b", NotTextError, "a web page", "trafilatura"),
    (r"<\?xml\b", NotTextError, "XML", "an XML tool such as xmlstarlet"),
)


@dataclass
class StreamPosition:
    """A place between two rows of a streamed data set, from which reading can resume."""

    rows: int
    state: dict[str, Any]  # the stream's `state_dict`
    tally: ReadingTally


class Reader:
    """One pass over one input. A stream starts at `position`, and moves it on as it is read."""

    def __init__(self, origin: Input, settings: CorpusSettings, position: StreamPosition | None = None) -> None:
        self.position = position
        self.tally = deepcopy(position.tally) if position else ReadingTally()
        self.share_read = 0.0
        self._origin, self._settings = origin, settings
        self._fields = settings.text_field or ["text"]
        self._rows_are_documents = True

    def parts(self) -> Parts:
        try:
            match self._origin:
                case Demo():
                    for document in demo_documents():
                        yield from (document, END)
                case DataSet() as data_set:
                    yield from self._data_set_parts(data_set)
                case File() as file:
                    yield from self._file_parts(file)
        except MissingColumnError as error:
            alternative = ", or pass --skip-bad-lines" if isinstance(error, BadLineError) else ""
            raise InputError(f"{error} Name the one that holds the text with --text-field{alternative}.") from None
        except BadLineError as error:
            raise InputError(f"{error} Mend it, or pass --skip-bad-lines.") from None

    def _file_parts(self, origin: File) -> Parts:
        try:
            with open_input(origin.path, self._settings.encoding) as file:
                layout, parts = self._recognise(file)
                self.tally.layouts[layout] = 1
                for count, part in enumerate(parts):
                    if count % 64 == 0 or len(part or "") > 4096:  # asking the file after every line would be slow
                        self.share_read = file.bytes_read / max(origin.size, 1)
                    yield part
        except NotTextError:
            if origin.named:
                raise
            self.tally += ReadingTally(other_files=1, first_other_files=[str(origin.path)])

    def _recognise(self, file: InputFile) -> tuple[str, Parts]:
        is_text_stated = self._settings.document != "auto"
        if not is_text_stated:
            _refuse_markup(file)
        kind = table_kind(file, self._fields)
        if kind is None and not is_text_stated and looks_like_conll(file):
            return "tagged sentences, without their tags", self._tagged_parts(file)
        if kind is None:
            return text_parts(file, self._settings.document, self._on_bad_line)
        place = f"{file.path}, {'line' if kind in ('CSV', 'JSON') else 'row'}"
        return f"{kind} records", self._record_parts(records(file, kind, self._fields, self._on_bad_line), place)

    def _tagged_parts(self, file: InputFile) -> Parts:
        for _, sentence in conll_records(ReadingSettings(), [], False, file, self._on_bad_line):
            yield as_written(tagging.SPEC.example([sentence["tokens"]], None, None)).texts[0]
            yield END

    def _data_set_parts(self, origin: DataSet) -> Parts:
        data_set = HubDataSet(origin.name, origin.config, "--corpus")
        splits = data_set.splits()
        split = origin.split or ("train" if len(splits) > 1 else splits[0])
        if split not in splits:
            raise InputError(
                f"{origin.name} has no {split} split, only {', '.join(splits)}. "
                f"Choose one with --corpus {origin.name}:{origin.config or ''}:SPLIT."
            )
        self.tally.layouts[f"the {split} split of a data set"] = 1
        rows = data_set.load(split, streaming=self._settings.streaming)
        return self._record_parts(self._tracked_records(rows, origin.name), f"{origin.name}, row")

    def _tracked_records(self, rows: Any, name: str) -> Iterator[Record]:
        if self.position:
            rows.load_state_dict(self.position.state)
        rows_before = self.position.rows if self.position else 0
        for record in data_set_records(rows, name, self._fields, rows_before=rows_before):
            yield record
            if hasattr(rows, "__len__"):
                self.share_read = record.line / len(rows)
            elif record.line % ROWS_BETWEEN_POSITIONS == 0 and self._rows_are_documents:
                self.position = StreamPosition(record.line, rows.state_dict(), deepcopy(self.tally))

    def _record_parts(self, rows: Iterable[Record], place: str) -> Parts:
        texts = self._texts(rows, place)
        first = [] if self.position else list(islice(texts, 3))
        # The hub's WikiText has a row for each line, and opens with a blank row, a title and another blank row.
        if [bool(text.strip()) for text in first] == [False, True, False] and is_wikitext(first):
            self._rows_are_documents = False
            yield from wikitext_parts(f"{text}\n" for text in chain(first, texts))
            return
        for text in chain(first, texts):
            self.tally.empty_rows += not text or text.isspace()
            yield text
            yield END

    def _texts(self, rows: Iterable[Record], place: str) -> Iterator[str]:
        for line, values in rows:
            try:
                text = "\n\n".join([_as_text(name, value) for name, value in values.items() if value not in (None, "")])
            except TypeError as error:
                self._on_bad_line(BadLineError(f"{place} {line}", str(error)))
            else:
                yield text.replace("\r\n", "\n")

    def _on_bad_line(self, error: BadLineError) -> None:
        if not self._settings.skip_bad_lines:
            raise error
        self.tally += ReadingTally(bad_lines=1, first_bad_lines=[str(error)])


def _refuse_markup(file: InputFile) -> None:
    """In a folder, a web page is left out like any file that is not text. A dump or an archive is always an error."""
    head = file.head_bytes[:4096].decode(file.encoding, "ignore")  # `file.head` would refuse an archive with pictures
    for start, error, name, tool in MARKUP:
        if re.match(rf"(?is)\s*(?:<\?xml.*?>\s*)?(?:{start})", head):
            raise error(
                f"{file.path} is {name}, and not prose. Extract its text with {tool}. "
                "To train on the markup itself, pass --document file."
            )


def _as_text(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    raise TypeError(f'"{name}" holds {repr(value)[:40]}, which is not text')


def no_text_error(source: str, tally: ReadingTally) -> InputError:
    return InputError(" ".join([f"--corpus {source} holds no text.", *omissions_of(tally)]))


def omissions_of(tally: ReadingTally) -> list[str]:
    """A sentence for each kind of thing that was not read."""
    omissions = []
    if tally.bad_lines:
        omissions.append(f"Skipped {counted(tally.bad_lines, 'bad line')}: {' '.join(tally.first_bad_lines)}")
    if tally.empty_rows:
        omissions.append(f"Found no text in {counted(tally.empty_rows, 'row')}.")
    if tally.other_files:
        more = ", ..." if tally.other_files > len(tally.first_other_files) else "."
        omissions.append(
            f"Left out {counted(tally.other_files, 'file')} (hidden, about the data, markup, or not text): "
            f"{', '.join(tally.first_other_files)}{more}"
        )
    return omissions
