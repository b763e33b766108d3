import gzip
import json
import os
import textwrap

import datasets
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from multicourse.errors import InputError
from multicourse.io import text as textfiles
from multicourse.pretrain.corpus.demo import demo_documents
from multicourse.pretrain.corpus.plaintext import pieces
from multicourse.pretrain.corpus.readers import Reader
from multicourse.pretrain.corpus.settings import CorpusSettings
from multicourse.pretrain.corpus.sources import DataSet, find_sources
from multicourse.pretrain.corpus.store import ReadingTally
from tests.loopback_hub import NAME, serving
from tests.pretrain.corpus.prose import sentences, write_lines

TEXTS = sentences(6)
WIKITEXT = [" ", " = One = ", " ", " A well @-@ known 1 @.@ 5 . ", " ", " = = Part = = ", " ", " x ", " = y = ", " "]
WIKITEXT += [" = Two = ", " ", " More . "]
ARTICLES = ["One\nA well-known 1.5 .\nPart\nx\ny", "Two\nMore ."]


def read(corpus, **options):
    settings = CorpusSettings(corpus=corpus, **options)
    documents, tally = [], ReadingTally()
    for origin in find_sources(settings)[0].inputs:
        reader = Reader(origin, settings)
        documents += [piece.text for piece in pieces(reader.parts(), 1 << 24)]
        tally += reader.tally
    return documents, tally


def documents_in(corpus, **options):
    return read(corpus, **options)[0]


@given(
    paragraphs=st.lists(st.lists(st.sampled_from(["a", "café", "two words", "x < y"]), min_size=1), min_size=1),
    gap=st.sampled_from(["\n\n", "\n \n\n", "\r\n\r\n"]),
    fragment=st.sampled_from([4, 1000]),
)
def test_plain_text_by_line_paragraph_and_file(tmp_path_factory, paragraphs, gap, fragment):
    path = tmp_path_factory.getbasetemp() / "plain.txt"
    blocks = ["\n".join(lines) for lines in paragraphs]
    path.write_bytes((gap + gap.join(blocks)).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(textfiles, "FRAGMENT_CHARACTERS", fragment)
        assert documents_in(path, document="line") == [line for lines in paragraphs for line in lines]
        assert documents_in(path, document="paragraph") == blocks
        assert documents_in(path, document="file") == ["\n\n".join(blocks)]


def test_the_layout_of_plain_text_is_recognised(tmp_path):
    path, paragraphs = tmp_path / "a", [" ".join(sentences(6, seed)) for seed in range(4)]
    assert documents_in(write_lines(path, [*TEXTS, "", ""])) == TEXTS
    assert documents_in(write_lines(path, [*TEXTS[:2], "", *TEXTS[2:]])) == ["\n".join(TEXTS[:2]), "\n".join(TEXTS[2:])]
    many = sentences(1000)
    assert documents_in(write_lines(path, [*many[:500], "", *many[500:]])) == many
    alike = [f"Record {index:03} says that the baker walks. It has no final stop" for index in range(50)]
    assert documents_in(write_lines(path, alike)) == alike

    write_lines(path, [textwrap.fill(paragraph, 70) + "\n" for paragraph in paragraphs])
    assert documents_in(path) == ["\n\n".join(paragraphs)]
    assert documents_in(path, document="paragraph") == paragraphs


def test_both_styles_of_wikiextractor_give_the_same_articles(tmp_path):
    articles = [f"Title {index}\n\n{text}\n\na < b" for index, text in enumerate(TEXTS)]
    tagged = [f'<doc id="1" url="u" title="A > B">\n{article}\n\n</doc>' for article in articles]
    assert documents_in(write_lines(tmp_path / "wiki_00", tagged)) == articles
    as_json = [json.dumps({"id": "1", "title": "T", "text": f"{article}\n"}) for article in articles]
    assert documents_in(write_lines(tmp_path / "wiki_01", as_json)) == articles


def test_a_damaged_wikiextractor_shard_is_named(tmp_path):
    start = '<doc id="1" url="u" title="t">'
    with pytest.raises(InputError, match=r"line 4: this <doc> is never closed.*--skip-bad-lines"):
        read(write_lines(tmp_path / "a", [start, "x", "</doc>", start, "y"]))
    with pytest.raises(InputError, match="line 4: text outside"):
        read(write_lines(tmp_path / "a", [start, "x", "</doc>", "stray"]))


def test_wikitext_as_a_file_and_as_the_hub_s_rows(tmp_path):
    assert documents_in(write_lines(tmp_path / "wiki.train.raw", WIKITEXT)) == ARTICLES
    parquet.write_table(pyarrow.table({"text": [line.strip() and f"{line}\n" for line in WIKITEXT]}), tmp_path / "rows")
    assert documents_in(tmp_path / "rows") == ARTICLES


def test_fields_are_joined_and_what_is_passed_over_is_counted(tmp_path):
    rows = [{"Title": "T", "body": ["a", "b"]}, {"Title": None, "body": ""}, {"Title": "U", "body": 7}]
    path = write_lines(tmp_path / "a.jsonl", map(json.dumps, rows))
    with pytest.raises(InputError, match=r'line 1: no "text".*--text-field'):
        read(path)
    with pytest.raises(InputError, match=r'line 3: "body" holds 7, which is not text.*--skip-bad-lines'):
        read(path, text_field="title,body")
    documents, tally = read(path, text_field="title,body", skip_bad_lines=True)
    assert (documents, tally.empty_rows, tally.bad_lines) == (["T\n\na\nb"], 1, 1)


def test_a_table_without_an_extension_or_a_text_column_is_not_read_as_prose(tmp_path):
    with pytest.raises(InputError, match="--text-field"):
        read(write_lines(tmp_path / "export", ["id;body", "1;a", "2;b"]))


def test_a_folder_is_read_in_order_without_what_is_not_data(tmp_path):
    write_lines(tmp_path / "b/2.txt", TEXTS[2:])
    (tmp_path / "a.gz").write_bytes(gzip.compress("\r\n".join(TEXTS[:2]).encode("utf-16")))
    (tmp_path / "b/loop").symlink_to(tmp_path)
    (tmp_path / "picture.png").write_bytes(b"\x89PNG\r\n")
    aside = [write_lines(tmp_path / name, ["Not data."]) for name in ("README.md", ".git/HEAD")]
    documents, tally = read(tmp_path)
    assert (documents, tally.other_files) == (TEXTS, 1)
    assert find_sources(CorpusSettings(corpus=tmp_path))[0].left_out == [tmp_path / ".git", aside[0]]
    assert documents_in(aside[0]) == ["Not data."]
    with pytest.raises(InputError, match="is not text"):
        read(tmp_path / "picture.png")


def test_a_glob_reads_each_file_once(tmp_path):
    write_lines(tmp_path / "a/1.txt", TEXTS[:2])
    write_lines(tmp_path / "a/b/2.txt", TEXTS[2:])
    assert documents_in(tmp_path / "**/*") == documents_in(tmp_path / "**/*.txt") == TEXTS


def test_sources_that_are_not_there_fail_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "data/books.txt", TEXTS)
    (tmp_path / "empty").mkdir()
    os.mkfifo("pipe")
    messages = {
        "data/book": "no such file or folder. Did you mean data/books.txt",
        "elsewhere/a.jsonl": "no such file",
        "books": "no such file",
        "data/*.csv": "matches no files",
        "empty": "holds no files",
        "pipe": "is a pipe",
    }
    for item, message in messages.items():
        with pytest.raises(InputError, match=message):
            find_sources(CorpusSettings(corpus=item))
    assert find_sources(CorpusSettings(corpus="team/news:de:test"))[0].inputs == [DataSet("team/news", "de", "test")]


@pytest.fixture
def hub_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    card = ["---", "configs:"]
    for config in ("en", "de"):
        card += [f"- config_name: {config}", "  data_files:"]
        (tmp_path / "news" / config).mkdir(parents=True)
        for split in ("train", "test"):
            name = f"{config}/{split}-00000-of-00001.parquet"
            card += [f"  - split: {split}", f"    path: {name}"]
            parquet.write_table(pyarrow.table({"id": [1, 2], "Text": [config, split]}), tmp_path / "news" / name)
    return write_lines(tmp_path / "news/README.md", [*card, "---"]).parent


@pytest.mark.parametrize("streaming", [False, True])
def test_a_data_set_in_the_hub_s_layout(hub_folder, streaming):
    assert documents_in(f"{hub_folder}:de", streaming=streaming) == ["de", "train"]
    assert documents_in(f"{hub_folder}:en:test", streaming=streaming) == ["en", "test"]
    messages = {"": r"'en', 'de'.*:CONFIG", ":fr": "not found", ":en:dev": "no dev split, only train, test"}
    for choice, message in messages.items():
        with pytest.raises(InputError, match=message):
            read(f"{hub_folder}{choice}", streaming=streaming)
    with pytest.raises(InputError, match=r'no "body".*--text-field'):
        read(f"{hub_folder}:en", streaming=streaming, text_field="body")


def test_a_data_set_from_save_to_disk(tmp_path):
    splits = {"train": datasets.Dataset.from_dict({"text": TEXTS}), "test": datasets.Dataset.from_dict({"text": ["x"]})}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert documents_in(tmp_path) == documents_in(tmp_path / "train") == TEXTS


def test_an_unreachable_hub_is_a_short_error(tmp_path):
    with serving(tmp_path) as hub:
        hub.go_offline()
        with pytest.raises(InputError, match=rf"{NAME}: no such file or folder.*hub failed: [^\n]*$"):
            read(NAME)


def test_the_demo_corpus_is_prose_without_repeats():
    paragraphs = [paragraph for document in demo_documents() for paragraph in document.split("\n\n")]
    words = " ".join(paragraphs).split()
    assert len(paragraphs) == len(set(paragraphs))
    assert len(words) > 150_000
    assert words.count("the") > 0.04 * len(words)
    assert ">>>" not in words


def test_real_files_are_recognised(real_data):
    documents, tally = read(real_data / "corpus/formats/wiki.valid.raw")
    assert (len(documents), tally.layouts) == (60, {"WikiText articles": 1})
    shard = real_data / "corpus/wikipedia/AB/wiki_54"
    assert len(documents_in(shard)) == shard.read_text().count("</doc>")
    (book,) = documents_in(real_data / "corpus/books/105_persuasion.txt")
    assert "was a man who, for his own amusement" in book


@pytest.mark.parametrize(
    ("content", "tool"),
    [
        (b'<?xml version="1.0"?>\n<mediawiki>\n<page><text>Some words.</text></page>', "wikiextractor"),
        (gzip.compress(b"WARC/1.1\r\nWARC-Type: response\r\n\r\n" + bytes(200)), "warcio"),
        (b"\xef\xbb\xbf<!DOCTYPE html>\n<p>Some words.</p>", "trafilatura"),
        (b'<?xml version="1.0"?>\n<TEI>Some words.</TEI>', "XML tool"),
    ],
    ids=["wiki", "warc", "html", "xml"],
)
def test_markup_is_refused_with_the_tool_that_converts_it(tmp_path, content, tool):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(InputError, match=tool):
        read(tmp_path / "a")


def test_a_web_page_among_texts_is_left_out_unless_markup_is_wanted(tmp_path):
    write_lines(tmp_path / "a.txt", ["The <html> tag opens a page."])
    write_lines(tmp_path / "b.htm", ["<html>Hello</html>"])
    documents, tally = read(tmp_path)
    assert (documents, tally.other_files) == (["The <html> tag opens a page."], 1)
    assert documents_in(tmp_path, document="file")[1] == "<html>Hello</html>"


def test_a_tagged_file_gives_its_sentences(tmp_path):
    treebank = [f"{at}\t{word}\t_\tX\t_\t_\t0\tdep\t_\t_" for at, word in enumerate(["Eva", "left"], 1)]
    assert documents_in(write_lines(tmp_path / "a", ["# sent_id = 1", *treebank, ""] * 2)) == ["Eva left"] * 2
    assert documents_in(write_lines(tmp_path / "b", ["京 B-LOC", "都 I-LOC", "", "はい O"])) == ["京都", "はい"]
