"""Reading any input as a stream of documents, and keeping count of what was not read."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from multicourse.errors import InputError, MulticourseError, first_line
from multicourse.io.hub import load_splits
from multicourse.io.records import MissingColumnError, Record, column_names
from multicourse.io.tables import records, table_kind
from multicourse.io.text import BadLineError, InputFile, NotTextError, open_input
from multicourse.pretrain.corpus.demo import demo_documents
from multicourse.pretrain.corpus.plaintext import END, Parts, is_wikitext, text_parts, wikitext_parts
from multicourse.pretrain.corpus.settings import CorpusSettings
from multicourse.pretrain.corpus.sources import DataSet, Demo, File, Input
from multicourse.pretrain.corpus.store import ReadingTally


class Reader:
    """One pass over one input."""

    def __init__(self, origin: Input, settings: CorpusSettings) -> None:
        self.tally = ReadingTally()
        self.share_read = 0.0
        self._origin, self._settings = origin, settings
        self._fields = settings.text_field or ["text"]

    def parts(self) -> Parts:
        try:
            match self._origin:
                case Demo():
                    yield from _whole(demo_documents())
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
        kind = table_kind(file, self._fields)
        if kind is None:
            return text_parts(file, self._settings.document, self._on_bad_line)
        place = f"{file.path}, {'line' if kind in ('CSV', 'JSON') else 'row'}"
        return f"{kind} records", self._record_parts(records(file, kind, self._fields, self._on_bad_line), place)

    def _data_set_parts(self, data_set: DataSet) -> Parts:
        split, row_count, rows = open_data_set(data_set, self._fields, streaming=self._settings.streaming)
        self.tally.layouts[f"the {split} split of a data set"] = 1

        def watched() -> Iterator[Record]:
            for record in rows:
                self.share_read = record.line / row_count if row_count else 0.0
                yield record

        return self._record_parts(watched(), f"{data_set.name}, row")

    def _record_parts(self, rows: Iterable[Record], place: str) -> Parts:
        texts = self._texts(rows, place)
        first = list(islice(texts, 3))
        # The hub's WikiText has a row for each line, and opens with a blank row, a title and another blank row.
        if [bool(text.strip()) for text in first] == [False, True, False] and is_wikitext(first):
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


def _as_text(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    raise TypeError(f'"{name}" holds {repr(value)[:40]}, which is not text')


def _whole(documents: Iterable[str]) -> Parts:
    for document in documents:
        yield document
        yield END


def no_text_error(source: str, tally: ReadingTally) -> InputError:
    return InputError(" ".join([f"--corpus {source} holds no text.", *omissions_of(tally)]))


def omissions_of(tally: ReadingTally) -> list[str]:
    omissions = []
    if tally.bad_lines:
        omissions.append(f"Skipped {counted(tally.bad_lines, 'bad line')}: {' '.join(tally.first_bad_lines)}")
    if tally.empty_rows:
        omissions.append(f"Found no text in {counted(tally.empty_rows, 'row')}.")
    if tally.other_files:
        more = ", ..." if tally.other_files > len(tally.first_other_files) else "."
        omissions.append(
            f"Left out {counted(tally.other_files, 'file')} (hidden, about the data, or not text): "
            f"{', '.join(tally.first_other_files)}{more}"
        )
    return omissions


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


ROWS_AT_ONCE = 128


def open_data_set(
    data_set: DataSet, columns: Sequence[str], *, streaming: bool
) -> tuple[str, int | None, Iterator[Record]]:
    """The split that was chosen, its number of rows if that is known, and the rows."""
    try:
        split, rows = _load(data_set, streaming)
    except InputError:
        raise
    except Exception as error:  # datasets raises many kinds, its own and those of its HTTP and Arrow libraries
        reason = first_line(error.__cause__ or error)
        if data_set.files:
            raise InputError(f"Cannot load the data set in {data_set.name}: {reason}") from error
        raise InputError(
            f"--corpus {data_set.name}: no such file or folder, and loading it from the hub failed: {reason}"
        ) from error
    return split, len(rows) if hasattr(rows, "__len__") else None, _records(data_set, rows, columns)


def _load(data_set: DataSet, streaming: bool) -> tuple[str, Any]:
    splits = load_splits(data_set.name, data_set.config, "--corpus", streaming=streaming, lone=data_set.split or "only")
    split = data_set.split or ("train" if len(splits) > 1 else str(next(iter(splits))))
    if split not in splits:
        raise InputError(
            f"{data_set.name} has no {split} split, only {', '.join(map(str, splits))}. "
            f"Choose one with --corpus {data_set.name}:{data_set.config or ''}:SPLIT."
        )
    return split, splits[split]


def _records(data_set: DataSet, rows: Any, columns: Sequence[str]) -> Iterator[Record]:
    if rows.column_names:  # a stream may not know them until its first row
        rows = rows.select_columns(list(column_names(columns, rows.column_names, data_set.name).values()))
    row = 0
    try:
        for batch in rows.iter(ROWS_AT_ONCE):
            names = column_names(columns, list(batch), data_set.name)
            for values in zip(*(batch[own] for own in names.values()), strict=True):
                row += 1
                yield Record(row, dict(zip(names, values, strict=True)))
    except InputError:
        raise
    except Exception as error:
        message = f"Cannot read {data_set.name} after row {row}: {first_line(error)}"
        # A broken connection is not bad input, and so the work done is kept.
        raise (InputError(message) if data_set.files else MulticourseError(f"{message} Run again.")) from error
