import bz2
import gzip
import lzma
import zipfile

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from multicourse.errors import InputError
from multicourse.io import text as textfiles
from multicourse.io.text import BadLineError, NotTextError, open_input

LINES = ["Grüße aus Köln, sagte er.", "", "नमस्ते दुनिया and more words", "最后 一行 🙂"]
TEXT = "\n".join(LINES) + "\n"
COMPRESSORS = {
    "none": bytes,
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}
ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def lines_of(path, data, encoding=None):
    path.write_bytes(data)
    with open_input(path, encoding) as file:
        return [line.removesuffix("\n") for _, line in file.lines()]


@given(
    lines=st.lists(st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="\ufeff"), min_size=1)),
    encoding=st.sampled_from(ENCODINGS),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    compression=st.sampled_from(sorted(COMPRESSORS)),
    final_newline=st.booleans(),
)
def test_any_way_of_saving_gives_the_same_lines(tmp_path_factory, lines, encoding, newline, compression, final_newline):
    lines = ["first", *lines]
    text = "\ufeff" + newline.join(lines) + newline * final_newline
    path = tmp_path_factory.getbasetemp() / "no_extension"
    assert lines_of(path, COMPRESSORS[compression](text.encode(encoding))) == lines


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_unicode_needs_no_byte_order_mark(tmp_path, encoding):
    assert lines_of(tmp_path / "a", TEXT.encode(encoding)) == LINES


def test_the_content_and_not_the_name_gives_the_compression(tmp_path):
    assert (
        lines_of(tmp_path / "a.gz", TEXT.encode()) == lines_of(tmp_path / "a.xz", gzip.compress(TEXT.encode())) == LINES
    )


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_files_joined_with_cat_are_read_whole(tmp_path, compression):
    assert lines_of(tmp_path / "a", COMPRESSORS[compression](TEXT.encode("utf-8-sig")) * 2) == LINES * 2


@pytest.mark.parametrize("compression", ["gzip", "bzip2", "xz", "zstd"])
def test_a_truncated_download_is_an_error(tmp_path, compression):
    data = COMPRESSORS[compression](" ".join(map(str, range(100_000))).encode())
    with pytest.raises(InputError, match=r"Cannot read .*cut short"):
        lines_of(tmp_path / "a", data[:-20])
    with pytest.raises(InputError, match=r"Cannot read .*damaged"):
        lines_of(tmp_path / "a", data[:10] + b"\xff" * 200 + data[210:])


@pytest.mark.parametrize(
    ("line", "encoding"),
    [("nedoporučuji", "cp1250"), ("kitűnő", "cp1250"), ("très bon", "cp1252"), ("美味しい", "shift_jis")],
)
def test_another_encoding_is_asked_for_and_never_guessed(tmp_path, line, encoding):
    assert lines_of(tmp_path / "a", line.encode(encoding), encoding) == [line]
    with pytest.raises(BadLineError, match=r"line 1: not valid UTF-8.*--encoding"), open_input(tmp_path / "a") as file:
        list(file.checked_fragments())
    assert lines_of(tmp_path / "a", line.encode("utf-8-sig"), encoding) == [line]


def test_damaged_utf16_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*--encoding"):
        lines_of(tmp_path / "a", TEXT.encode("utf-16")[:-1])


@pytest.mark.parametrize(("bad", "fault"), [(b"caf\xe9", "not valid UTF-8.*--encoding"), (b"a\x00b", "holds a NUL")])
def test_a_line_that_is_not_text_is_named_or_handed_over(tmp_path, bad, fault):
    path = tmp_path / "a.txt"
    path.write_bytes(b"one\n" + bad + b"\nthree\n")
    with pytest.raises(BadLineError, match=f"a.txt, line 2: {fault}"), open_input(path) as file:
        list(file.checked_fragments())
    errors = []
    with open_input(path) as file:
        assert list(file.checked_fragments(errors.append)) == [(1, "one\n"), (3, "three\n")]
    assert len(errors) == 1


@pytest.mark.parametrize("length", [7, 8, 16, 30])
def test_a_huge_line_comes_in_fragments(tmp_path, monkeypatch, length):
    monkeypatch.setattr(textfiles, "FRAGMENT_CHARACTERS", 8)
    assert lines_of(tmp_path / "a", b"x" * length + b"\r\n" + b"y" * length) == ["x" * length, "y" * length]
    with open_input(tmp_path / "a") as file:
        assert max(len(fragment) for _, fragment in file.fragments()) <= 8


def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(textfiles, "FRAGMENT_CHARACTERS", 8)
    monkeypatch.setattr(textfiles, "MAX_RECORD_CHARACTERS", 20)
    with pytest.raises(BadLineError, match="line 2: longer than 20"):
        lines_of(tmp_path / "a", b"short\n" + b"x" * 100)


def test_binary_files_and_archives_are_told_from_text(tmp_path):
    (tmp_path / "noise").write_bytes(bytes(range(256)) * 4)
    (tmp_path / "paper").write_bytes(b"%PDF-1.7\nplain looking text")
    with zipfile.ZipFile(tmp_path / "bundle", "w") as archive:
        archive.writestr("a.txt", TEXT * 50)
    for name, message in {"noise": "not text", "paper": "not text", "bundle": "Unpack"}.items():
        with pytest.raises(NotTextError, match=message), open_input(tmp_path / name) as file:
            _ = file.head
