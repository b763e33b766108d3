"""Any source of examples as rows that can be read again and again, with the first of them at hand."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from multicourse.console import say, warn
from multicourse.errors import InputError, did_you_mean
from multicourse.finetune.data.conll import conll_records, looks_like_conll
from multicourse.finetune.data.names import USUAL
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.data.squad import flattened
from multicourse.finetune.kinds import tagging
from multicourse.finetune.task.task import Task
from multicourse.io.cells import as_label, is_blank, is_number
from multicourse.io.legacy_encoding import guess_encoding
from multicourse.io.records import Hints, Record, folded
from multicourse.io.tables import read_table, table_kind
from multicourse.io.text import BadLineError, BadLineHandler, InputFile, is_unicode, open_input

SAMPLE_ROWS = 500
SENTENCE = re.compile(r"\S+ \S+ \S|[.!?\u3002]$|.{30}")
CODE = re.compile(r"(?=.*\d)(?:[!-~]{1,40}|[\d ./:,-]{1,30}(?:[AP]M)?)")
SEPARATOR = re.compile(r'[\t,;|"]')

Reader = Callable[[BadLineHandler], Iterator[Record]]


@dataclass(frozen=True)
class Table:
    name: str
    read: Reader
    sample: list[dict[str, Any]]
    has_header: bool = True
    first_line: int = 0
    is_grid: bool = False  # whether a gap between two rows' lines is an empty row

    @staticmethod
    def from_reader(name: str, read: Reader, *, has_header: bool = True, is_grid: bool = False) -> "Table":
        def rows(on_bad_line: BadLineHandler) -> Any:
            return flattened(read(on_bad_line), name)

        faults: list[InputError] = []  # whoever reads the whole table decides what to do about them
        with closing(rows(faults.append)) as records:
            sample = list(islice(records, SAMPLE_ROWS))
        if faults and not sample:
            raise faults[0]
        return Table(
            name, rows, [record.values for record in sample], has_header, sample[0].line if sample else 0, is_grid
        )

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.sample for name in row))

    def cells(self, column: str) -> list[Any]:
        """Those of the sample that are not blank."""
        return [row[column] for row in self.sample if not is_blank(row.get(column))]


def open_file(
    location: str | Path, options: ReadingSettings, task: Task | None = None, *, labelled: bool = True
) -> Table:
    path = Path(location).expanduser()
    if not path.is_file():
        neighbours = map(str, path.parent.iterdir()) if path.parent.is_dir() else ()
        fault = "not a plain file." if path.exists() else f"no such file.{did_you_mean(str(path), neighbours)}"
        raise InputError(f"{location}: {fault}")
    encoding = options.encoding
    if not encoding and (encoding := guess_encoding(path)):
        warn(f"{path} is not Unicode, and was read as Windows-1252. If that garbles its letters, pass --encoding.")
    table = _opened(path, encoding, options, task, labelled)
    if not table.sample:
        raise InputError(f"{path} has no rows.")
    return table


def _opened(path: Path, encoding: str | None, options: ReadingSettings, task: Task | None, labelled: bool) -> Table:
    asked = [*",".join(options.text_field).split(","), *options.text_field, options.label_field or ""]
    wanted = asked + ([name for names in (*task.text, task.label) for name in names] if task else [])
    usual = USUAL | {folded(name) for name in wanted if name and not name.isdecimal()}
    hints = Hints(usual, sheet=options.sheet)
    if task:
        hints = replace(hints, plain_tabs=task.plain_tabs, last_column=task.last_column)

    with open_input(path, encoding) as file:
        kind = table_kind(file)
        is_text = kind in ("CSV", None)
        lines = [line for line in file.head_lines if line.strip()] if is_text else []
        if lines and _is_conll(file, lines, (options.kind or (task and task.kind)) == tagging.SPEC.name, labelled):
            return Table.from_reader(str(path), partial(_read_text, conll_records, path, encoding))
        if is_text and not labelled and _is_lines(file, lines, hints):
            return Table.from_reader(str(path), partial(_read_text, _line_records, path, encoding), is_grid=True)
    is_grid, is_named = is_text or kind == "xlsx", any(hints.known(SEPARATOR.split(line)) for line in lines[:3])

    def table(hints: Hints) -> Table:
        def read(on_bad_line: BadLineHandler) -> Iterator[Record]:
            return read_table(path, encoding=encoding, hints=hints, on_bad_line=on_bad_line)

        return Table.from_reader(str(path), read, has_header=hints.has_header, is_grid=is_grid)

    headless = partial(table, replace(hints, has_header=False))
    if is_grid and not is_named and any(name.isdecimal() for name in asked):
        return headless()
    try:
        headed = table(hints)
    except InputError:
        if is_named or not is_text:
            raise
        return headless()  # a row that is taken for the header may hold one value twice
    if not is_grid or (is_named and not headed.sample):
        return headed
    if _header_is_a_row(headed, hints):
        return headless()
    if headed.first_line > 2:
        tell = say if hints.known(headed.columns) else warn
        tell(f"{path}: the rows start at line {headed.first_line}. What is above their header is passed over.")
    return headed


def _is_conll(file: InputFile, lines: list[str], has_tags: bool, labelled: bool) -> bool:
    """Without B- and I- tags to go by, it takes a tagging task, and short lines in blocks."""
    most_fields = 4 if labelled or all("\t" in line for line in lines) else 1
    in_blocks = "\n\n" in file.head.strip() and all(len(line.split()) <= most_fields for line in lines)
    return looks_like_conll(file) or (has_tags and in_blocks and file.suffix != ".csv")


def _is_lines(file: InputFile, lines: list[str], hints: Hints) -> bool:
    """Whether each line is one text, commas and all."""
    if file.suffix in (".csv", ".tsv") or 2 * sum("\t" in line for line in lines) > len(lines):
        return False
    first = SEPARATOR.split(lines[0].strip()) if lines else []
    is_header = hints.known(first) > 1 or [folded(cell) for cell in first] in (["text"], ["sentence"], ["prediction"])
    return not is_header


def _header_is_a_row(table: Table, hints: Hints) -> bool:
    names = table.columns
    if hints.known(names) > 1 or (names and names == [str(number) for number in range(len(names))]):  # pandas' own
        return False
    columns = {name: [str(cell).strip() for cell in table.cells(name)] for name in names}
    columns = {name: cells for name, cells in columns.items() if cells and not name.startswith("unnamed (")}
    coded = {name: cells for name, cells in columns.items() if all(map(CODE.fullmatch, cells))}
    if any(not re.search(r"\d", name) for name in coded):  # a word above numbers or dates
        return False
    if any(hints.known([name]) and any(map(SENTENCE.search, cells)) for name, cells in columns.items()):
        return False
    if any(is_number(name) or _shape(name) in map(_shape, cells) for name, cells in coded.items()):
        return True
    if len(names) > 1 and any(as_label(name) in map(as_label, cells) for name, cells in columns.items()):
        return True
    if hints.known(names) or len(names) < 2:
        return not names or bool(SENTENCE.search(names[0]) and not hints.known(names))
    # A survey's header has sentences too, but they ask something.
    return any(
        name.endswith((".", "!", "\u3002")) or (len(name.split()) > 4 and name[-1] not in "?:)") for name in names
    )


def _shape(code: str) -> str:
    return re.sub(r"[a-zA-Z]+", "a", re.sub(r"\d+", "9", code.strip()))


def _read_text(reader: Any, path: Path, encoding: str | None, on_bad_line: BadLineHandler) -> Iterator[Record]:
    with open_input(path, encoding) as file:
        yield from reader(file, on_bad_line)


def _line_records(file: InputFile, on_bad_line: BadLineHandler) -> Iterator[Record]:
    for number, line in file.lines(on_bad_line):
        if not is_unicode(line):
            on_bad_line(BadLineError(file.place(number), file.encoding_fault()))
        elif line.strip():
            yield Record(number, {"text": line.removesuffix("\n")})
