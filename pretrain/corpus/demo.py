"""The demo corpus: English that comes with Python, from its reference text and its library's docstrings."""

import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "pydoc_data", "encodings", "__pycache__"}
# A triple-quoted string that opens a line. Matching these is many times faster than parsing every module.
DOCSTRING = re.compile(r'^[ \t]*r?"""(.*?)"""[ \t]*$|""".*?"""', re.DOTALL | re.MULTILINE)
WORD = re.compile(r"""[("'“‘]*[A-Za-z][a-z]*(?:[-'’][a-z]+)*[)"'”’.,;:!?]*""")  # noqa: RUF001
FEWEST_WORDS = 5
LEAST_SHARE_OF_WORDS = 0.7


def demo_documents() -> Iterator[str]:
    """One document for each topic of the reference and each docstring, with no paragraph given twice."""
    seen: set[str] = set()
    for text in (*_reference_topics(), *_docstrings()):
        fresh = [paragraph for paragraph in dict.fromkeys(prose(text)) if paragraph not in seen]
        seen.update(fresh)
        if fresh:
            yield "\n\n".join(fresh)


def _reference_topics() -> list[str]:
    from pydoc_data.topics import topics  # nothing but one dict

    return [topics[name] for name in sorted(topics)]


def _docstrings() -> Iterator[str]:
    for path in modules(Path(sysconfig.get_path("stdlib"))):
        source = path.read_text(encoding="utf-8", errors="replace")
        yield from (match[1] for match in DOCSTRING.finditer(source) if match[1])


def modules(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.suffix == ".py":
            yield path
        elif path.name not in LEFT_OUT and path.is_dir():
            yield from modules(path)


def prose(text: str) -> Iterator[str]:
    """The unwrapped paragraphs that are sentences, and not code, tables or grammar."""
    for paragraph in re.split(r"\n\s*\n", text):
        words = [word for word in paragraph.replace("*", "").split() if word.strip("=-~")]
        plain = sum(1 for word in words if WORD.fullmatch(word))
        if plain >= max(FEWEST_WORDS, LEAST_SHARE_OF_WORDS * len(words)) and ">>>" not in words:
            yield " ".join(words)
