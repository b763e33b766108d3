"""Opening users' files however they were saved. Content, and not the name, gives the compression and the encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from multicourse.errors import InputError, first_line

HEAD_BYTES = 1 << 18  # what is looked at to recognise a format
FRAGMENT_CHARACTERS = 1 << 20
MAX_RECORD_CHARACTERS = 100_000_000
COMPRESSED_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd"}
BYTE_ORDER_MARK = "\ufeff"
END_OF_FILE_MARK = "\x1a"  # left by DOS tools
WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
ARCHIVE = re.compile(rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar[\x00 ]", re.DOTALL)
NOT_TEXT = re.compile(rb"%PDF-\d|\x89PNG|\xff\xd8\xff|GIF8[79]a|\xd0\xcf\x11\xe0|\{\\rtf1|\x80[\x02-\x05]")

# Bytes that cannot be decoded become a lone surrogate, so that the fault can be reported with its line.
codecs.register_error("multicourse", lambda error: ("\udcff", getattr(error, "end", 0)))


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
        self.path = path
        self._raw, self._stack, self._fallback_encoding = raw, stack, encoding
        self._decompress = _decompressor(raw.read(10))
        self.head_bytes = self.stream().read(HEAD_BYTES)

    @property
    def is_compressed(self) -> bool:
        return self._decompress is not None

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
    def encoding(self) -> str:
        for encoding in ("utf-8", *WIDE_ENCODINGS):
            if self.head_bytes.startswith(BYTE_ORDER_MARK.encode(encoding)):
                return encoding
        if wide := _unmarked_wide_encoding(self.head_bytes):
            return wide
        return self._fallback_encoding if self._fallback_encoding and not self._is_plainly_utf8() else "utf-8"

    @cached_property
    def head(self) -> str:
        """The start of the text, for recognising its format. It may stop in the middle of a line."""
        if ARCHIVE.match(self.head_bytes):
            raise NotTextError(f"{self.path} is an archive or an office document. Unpack it, or save it as text.")
        text = self.head_bytes.decode(self.encoding, "replace").lstrip(BYTE_ORDER_MARK)
        if NOT_TEXT.match(self.head_bytes) or len(CONTROL_CHARACTERS.findall(text)) > max(2, len(text) / 20):
            raise NotTextError(f"{self.path} is not text. Convert it, or name its --encoding.")
        return text.replace("\r\n", "\n").replace("\r", "\n")

    @cached_property
    def head_lines(self) -> list[str]:
        """The whole lines of `head`, with their ends."""
        lines = io.StringIO(self.head).readlines()
        return lines if self.fits_in_head else lines[:-1]

    def place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def encoding_fault(self) -> str:
        remedy = "if the file has another encoding, name it: --encoding cp1252, cp1251, shift_jis, ..."
        return f"not valid {self.encoding.upper()} ({remedy})"

    def stream(self) -> BinaryIO:
        """The decompressed bytes, from their start."""
        self._raw.seek(0)
        borrowed = self._stack.enter_context(open(self._raw.fileno(), "rb", closefd=False))  # noqa: SIM115
        return self._stack.enter_context(self._decompress(borrowed)) if self._decompress else borrowed

    def fragments(self) -> Iterator[tuple[int, str]]:
        """Numbered lines that end in "\\n". A huge one comes in several fragments, of which only the last does."""
        encoding = self.encoding
        text = io.TextIOWrapper(self.stream(), encoding, errors="multicourse")
        self._stack.enter_context(text)
        number, at_start = 1, True
        while fragment := text.readline(FRAGMENT_CHARACTERS):
            is_last = fragment[-1] != "\n" and len(fragment) < FRAGMENT_CHARACTERS
            if is_last:
                fragment = fragment.removesuffix(END_OF_FILE_MARK) + "\n"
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
                fault = "holds a NUL character" if "\x00" in fragment else self.encoding_fault()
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

    def _is_plainly_utf8(self) -> bool:
        """Whether the first stretch that is not ASCII reads as UTF-8, which other encodings hardly ever do."""
        stream = self.stream()
        while block := stream.read(HEAD_BYTES):
            if not block.isascii():
                following = stream.read(HEAD_BYTES)
                return is_unicode(codecs.utf_8_decode(block + following, "surrogateescape", not following)[0])
        return False


@contextmanager
def open_input(path: Path, encoding: str | None = None) -> Iterator[InputFile]:
    """Open a file. `encoding` applies if it is not Unicode. Damaged compression is reported as bad input."""
    try:
        with ExitStack() as stack:
            yield InputFile(path, stack.enter_context(path.open("rb", buffering=0)), stack, encoding)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or f"it is cut short or damaged ({first_line(error)})"
        raise InputError(f"Cannot read {path}: {reason}.") from error


def _decompressor(magic: bytes) -> Callable[[BinaryIO], Any] | None:
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", magic):
        return bz2.open
    if magic.startswith(b"\xfd7zXZ\x00"):
        return lzma.open
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", magic):  # a frame, or the skippable one of pzstd
        return _open_zstd
    return None


def _open_zstd(file: BinaryIO) -> BinaryIO:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


def _unmarked_wide_encoding(head: bytes) -> str | None:
    """UTF-16 and UTF-32 give themselves away by their spaces and line ends, which come with zero bytes."""
    if b"\x00" not in head:
        return None
    blanks = {}
    for encoding in WIDE_ENCODINGS:
        text = head[: len(head) // 4 * 4].decode(encoding, "replace")[:-1]
        if "\ufffd" not in text and not CONTROL_CHARACTERS.search(text):
            blanks[encoding] = text.count(" ") + text.count("\n")
    # A stray NUL in ordinary text makes a wide blank by chance, but leaves most blanks narrow.
    best = max(blanks, key=blanks.__getitem__, default=None)
    return best if best and blanks[best] > max(head.count(b" ") + head.count(b"\n"), 4) / 4 else None
