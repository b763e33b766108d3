"""Telling Windows-1252, in which Excel saves Western text, from other encodings that also have no mark."""

import re
from pathlib import Path

from multicourse.io.text import HEAD_BYTES, open_input

WESTERN = "cp1252"
# What other encodings look like when read as Windows-1252.
IMPLAUSIBLE = re.compile(
    r"[^\x00-\x7f]{4,}"  # Cyrillic, Greek, Arabic and East Asian words
    r"|[\xc2-\xc5\xe2][\x80-\xbf\u0152-\u2122]"  # UTF-8 with a stray byte
    r"|[a-z][\xa1-\xac\xaf-\xb3\xb5\xb6\xb8-\xdd\xf0\xf8\xfd\xfe\u0152\u0160\u0178\u017d\u0192\u02c6\u2020\u2021\u201a\u201e][a-z]"
    r"|\ufffd"
)
NORDIC = "\xf0\xf8\xfd\xfe"  # letters there, and the look of Czech and Turkish ones


def guess_encoding(path: Path) -> str | None:
    """cp1252 if the file is not Unicode and reads well as that. Otherwise None, and reading it will name the fault."""
    with open_input(path, WESTERN) as file:
        if file.encoding != WESTERN or b"\x00" in file.head_bytes:
            return None
        stream = file.stream()
        while (block := stream.read(HEAD_BYTES)).isascii():
            if not block:
                return None
    text = block.decode(WESTERN, "replace")
    if "\xe5" in text or "\xe6" in text:
        text = text.translate(dict.fromkeys(map(ord, NORDIC), "o"))
    odd = sum(not character.isascii() for match in IMPLAUSIBLE.findall(text) for character in match)
    return WESTERN if odd * 20 < len(text) - len(text.encode("ascii", "ignore")) else None
