import pytest

from tests.pretrain.corpus.prose import sentences, write_lines, write_vocabulary


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MULTICOURSE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def vocabulary(tmp_path):
    return write_vocabulary(tmp_path / "vocab.txt")


@pytest.fixture
def text(tmp_path):
    return write_lines(tmp_path / "text.txt", sentences(300))
