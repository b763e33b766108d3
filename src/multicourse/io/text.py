"""Opening users' files, compressed or not, and reading their text as numbered lines."""

import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from xopen import xopen

from multicourse.errors import InputError, did_you_mean, first_line

HEAD_BYTES = 1 << 18  # the start of a file, from which its format is recognised
FRAGMENT_CHARACTERS = 1 << 20
MAX_RECORD_CHARACTERS = 100_000_000
COMPRESSED_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd"}
BYTE_ORDER_MARK = "\ufeff"
ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|copying|citation)(\.(md|txt|rst|cff))?|dataset_infos?\.json", re.I)
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
# Archives, documents and pictures, whose first bytes can pass for text.
OTHER_FORMATS = re.compile(rb"PK\x03\x04|.{257}ustar[\x00 ]|%PDF-\d|\{\\rtf1|\x89PNG|\xff\xd8\xff", re.DOTALL)


class BadLineError(InputError):
    """One line or row that cannot be read. The rest of its file still can."""

    def __init__(self, place: str, fault: str) -> None:
        super().__init__(f"{place}: {fault}.")


class NotTextError(InputError):
    """A picture, an archive or some other file that holds no text we can read."""


BadLineHandler = Callable[[BadLineError], None]


def refuse(error: BadLineError) -> None:
    raise error


def is_unicode(text: str) -> bool:
    """False if the text holds a lone surrogate: the trace of undecodable bytes, or of half a JSON escape."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


class InputFile:
    """A file opened by `open_input`. Read it once, through `stream`, `fragments` or `lines`."""

    def __init__(self, path: Path, raw: BinaryIO, stack: ExitStack, encoding: str | None) -> None:
        self.path, self._raw, self._stack = path, raw, stack
        self.head_bytes = self.stream().read(HEAD_BYTES)
        unicode_form = json.detect_encoding(self.head_bytes)
        has_byte_order_mark = unicode_form in ("utf-8-sig", "utf-16", "utf-32")
        self.encoding = encoding if encoding and not has_byte_order_mark else unicode_form

    @property
    def fits_in_head(self) -> bool:
        return len(self.head_bytes) < HEAD_BYTES

    @property
    def suffix(self) -> str:
        """The extension in lower case, under any that only names the compression."""
        suffixes = [suffix.lower() for suffix in self.path.suffixes if suffix.lower() not in COMPRESSED_SUFFIXES]
        return suffixes[-1] if suffixes else ""

    @property
    def bytes_read(self) -> int:
        return self._raw.tell()

    @cached_property
    def head(self) -> str:
        """The start of the text, for recognising its format. It may stop in the middle of a line."""
        text = self.head_bytes.decode(self.encoding, "replace").lstrip(BYTE_ORDER_MARK)
        # A zero among its first bytes makes any file look like UTF-16 without a mark.
        is_noise = self.encoding.endswith(("-le", "-be")) and "\ufffd" in text[:-1]
        has_controls = len(CONTROL_CHARACTERS.findall(text)) > 2 + len(text) / 20
        if OTHER_FORMATS.match(self.head_bytes) or is_noise or has_controls:
            raise NotTextError(f"{self.path} is not text. Unpack or convert it, or name its --encoding.")
        return text.replace("\r\n", "\n").replace("\r", "\n")

    @cached_property
    def head_lines(self) -> list[str]:
        """The whole lines of `head`, with their ends."""
        lines = io.StringIO(self.head).readlines()
        return lines if self.fits_in_head else lines[:-1]

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def encoding_fault(self) -> str:
        remedy = "if the file has another encoding, name it: --encoding cp1252, cp1250, shift_jis, ..."
        return f"not valid {self.encoding.removesuffix('-sig').upper()} ({remedy})"

    def stream(self) -> BinaryIO:
        """The decompressed bytes, from their start."""
        self._raw.seek(0)
        # Given a file without a name, xopen goes by the content and not by the extension.
        nameless = self._stack.enter_context(open(self._raw.fileno(), "rb", closefd=False))  # noqa: SIM115
        return self._stack.enter_context(xopen(nameless, "rb", threads=0))

    def fragments(self) -> Iterator[tuple[int, str]]:
        """Numbered lines that end in "\\n". A huge one comes in several fragments, of which only the last does."""
        # Undecodable bytes become lone surrogates, so that the fault can be reported with its line.
        text = self._stack.enter_context(io.TextIOWrapper(self.stream(), self.encoding, "surrogateescape"))
        number, at_start = 1, True
        while fragment := text.readline(FRAGMENT_CHARACTERS):
            if fragment[-1] != "\n" and len(fragment) < FRAGMENT_CHARACTERS:
                fragment += "\n"
            # Files joined with `cat` have a mark at each seam.
            yield number, fragment.lstrip(BYTE_ORDER_MARK) if at_start else fragment
            at_start = fragment[-1] == "\n"
            number += at_start
        if not at_start:
            yield number, "\n"

    def checked_fragments(self, on_bad_line: BadLineHandler = refuse) -> Iterator[tuple[int, str]]:
        """`fragments`, without the lines that are not text."""
        bad_line = started_line = 0
        for number, fragment in self.fragments():
            if number != bad_line and ("\x00" in fragment or not is_unicode(fragment)):
                bad_line = number
                fault = "holds a NUL character" if is_unicode(fragment) else self.encoding_fault()
                on_bad_line(BadLineError(self.place(number), fault))
                if started_line == number:
                    yield number, "\n"
            if number != bad_line:
                started_line = number
                yield number, fragment

    def lines(self, on_bad_line: BadLineHandler = refuse) -> Iterator[tuple[int, str]]:
        """Numbered whole lines, for formats that need a record in memory. Check their text with `is_unicode`."""
        fragments: list[str] = []
        too_long = 0
        for number, fragment in self.fragments():
            if number == too_long:
                continue
            fragments.append(fragment)
            if (len(fragments) - 1) * FRAGMENT_CHARACTERS + len(fragment) > MAX_RECORD_CHARACTERS:
                too_long, fragments = number, []
                on_bad_line(BadLineError(self.place(number), f"longer than {MAX_RECORD_CHARACTERS:,} characters"))
            elif fragment.endswith("\n"):
                line, fragments = "".join(fragments), []
                yield number, line


@contextmanager
def open_input(path: Path, encoding: str | None = None) -> Iterator[InputFile]:
    """Open a file in `encoding`, or else in Unicode. A byte-order mark overrules `encoding`."""
    try:
        with ExitStack() as stack:
            yield InputFile(path, stack.enter_context(path.open("rb", buffering=0)), stack, encoding)
    except UnicodeError as error:  # surrogates cannot stand in for a damaged UTF-16 or UTF-32 character
        raise InputError(f"Cannot read {path}: {first_line(error)}. Check its --encoding.") from error
    except Exception as error:
        # Each decompressor has an error class of its own, and xopen chooses among several.
        if not (isinstance(error, OSError | EOFError) or re.search("zlib|igzip|lzma|zstd", type(error).__module__)):
            raise
        reason = getattr(error, "strerror", None) or f"it is cut short or damaged ({first_line(error)})"
        raise InputError(f"Cannot read {path}: {reason}.") from error


def files_in(locations: Iterable[str], option: str = "") -> list[Path]:
    """A folder means its files, but for hidden ones, READMEs and licences."""
    files = []
    for location in locations:
        if not (path := Path(location).expanduser()).exists():
            raise no_such_path(location, option)
        inside = [file for file in path.glob("[!.]*") if file.is_file() and not ABOUT_THE_DATA.fullmatch(file.name)]
        if path.is_dir() and not inside:
            raise InputError(f"{path} holds no files of data.")
        files += sorted(inside) or [path]
    return files


def no_such_path(location: str, option: str = "") -> InputError:
    return InputError(f"{option} {location}: no such file or folder.{similar_path(location)}".lstrip())


def similar_path(location: str | Path) -> str:
    """As `did_you_mean`, among the files beside it."""
    path = Path(location).expanduser()
    return did_you_mean(str(path), map(str, path.parent.iterdir()) if path.parent.is_dir() else ())
