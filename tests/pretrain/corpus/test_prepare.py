import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow
import pytest
from filelock import FileLock
from pyarrow import parquet
from transformers import AutoTokenizer

from multicourse.errors import InputError, MulticourseError
from multicourse.models.tokenization import load_tokenizer
from multicourse.pretrain.corpus import readers, tokenizing
from multicourse.pretrain.corpus.prepare import corpus_has_changed
from multicourse.pretrain.corpus.settings import CorpusSettings
from multicourse.pretrain.corpus.sources import LOCK
from tests.loopback_hub import NAME, serving
from tests.pretrain.corpus.prose import (
    WORDS,
    contents,
    ids_of,
    opened,
    prepare,
    sentences,
    write_lines,
    write_vocabulary,
)

KILLED_RUN = """
import os, sys
from multicourse.pretrain.corpus import tokenizing
from multicourse.pretrain.corpus.prepare import PrepareSettings, prepare_corpus

tokenizing.BATCH_CHARACTERS, tokenizing.PIECE_LENGTH, tokenizing.SECONDS_BETWEEN_SAVES = 3000, 200, 0
syncs_left, real_sync = int(sys.argv[1]), os.fsync

def sync(descriptor):
    global syncs_left
    syncs_left -= 1
    os.kill(os.getpid(), 9) if syncs_left == 0 else real_sync(descriptor)

os.fsync = sync
prepare_corpus(PrepareSettings(out=sys.argv[2], corpus=sys.argv[3:], skip_bad_lines=True))
"""
ONE_RANK = """
import sys
from multicourse.pretrain.corpus.prepare import CorpusSettings, open_corpus
print(open_corpus(CorpusSettings(corpus=sys.argv[1])).fingerprint)
"""


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_the_stored_tokens_are_the_stock_tokenizer_s(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tokenizing, "BATCH_CHARACTERS", 1000)
    monkeypatch.setattr(tokenizing, "PIECE_LENGTH", 300)
    lines = [*sentences(200), " ".join(sentences(100, 1))]
    result = prepare(write_lines(tmp_path / "a.txt", lines), tmp_path / "out", tokenizer_kind=kind, vocab_size=300)
    expected = AutoTokenizer.from_pretrained(tmp_path / "out")(lines, add_special_tokens=False).input_ids
    corpus = opened(tmp_path / "out")
    (source,) = corpus.sources
    assert sorted(ids_of(source.train) + ids_of(source.held_out)) == sorted(map(tuple, expected))
    assert (result["documents"], result["tokens"]) == (len(lines), sum(map(len, expected)))
    assert result["tokens_per_word"] == pytest.approx(result["tokens"] / len(" ".join(lines).split()), rel=0.01)
    assert isinstance(source.train.tokens, np.memmap)
    counts = Counter(source.train.tokens.tolist())
    assert corpus.token_counts.tolist() == [counts[index] for index in range(len(corpus.tokenizer))]


def test_a_vocabulary_past_65536_keeps_its_ids(tmp_path, text):
    vocabulary = write_vocabulary(tmp_path / "vocab.txt", [*(f"w{index}" for index in range(66_000)), *WORDS])
    assert opened(text, tokenizer=vocabulary).sources[0].train.tokens.max() > 66_000


def test_the_fingerprint_follows_content_alone(tmp_path, text, vocabulary):
    lines = sentences(300)
    as_json = tmp_path / os.fsdecode(b"caf\xe9")
    as_json.write_text("\r\n".join(json.dumps({"TEXT": line}) for line in lines), encoding="utf-16")
    same = [text, as_json, write_lines(tmp_path / "a.csv", ["id;Text", "0;\u200b", *(f"1;{line}" for line in lines)])]
    fingerprints = {opened(path, tokenizer=vocabulary, corpus_weights=2).fingerprint for path in same}
    assert len(fingerprints) == 1
    joined = write_lines(tmp_path / "joined", [f"{lines[0]} {lines[1]}", *lines[2:]])
    assert opened(joined, tokenizer=vocabulary).fingerprint not in fingerprints


def test_weights_are_stored_and_can_be_overridden(tmp_path, text):
    other, out = write_lines(tmp_path / "other.txt", sentences(50, 1)), tmp_path / "out"
    prepare([text, other], out, corpus_weights="3,1")
    assert [source.weight for source in opened(out).sources] == [3, 1]
    assert [source.weight for source in opened(out, corpus_weights="1,2").sources] == [1, 2]
    mixed = opened([other, out], corpus_weights="1,2,3")
    assert [source.name for source in mixed.sources] == [str(other), str(text), str(other)]
    assert mixed.token_counts.sum() == sum(len(source.train.tokens) for source in mixed.sources)
    with pytest.raises(InputError, match="the corpus has 2, and 1 were given"):
        opened(out, corpus_weights="1")
    with pytest.raises(InputError, match="Pass --corpus-weights"):
        opened([other, out])


def test_different_tokenizers_are_refused(tmp_path, text, vocabulary):
    prepare(text, tmp_path / "out")
    given = load_tokenizer(str(vocabulary))
    for corpus, model, options in [
        (tmp_path / "out", given, {}),
        (tmp_path / "out", None, {"tokenizer": vocabulary}),
        (text, given, {"tokenizer": tmp_path / "out"}),
    ]:
        with pytest.raises(InputError, match=r"tokenizers of .* differ"):
            opened(corpus, model, **options)
    assert opened(text, given, tokenizer="train").tokenizer is given


def test_a_poor_fit_is_reported_on_every_open(tmp_path, vocabulary, text, capsys):
    opened(text, tokenizer=vocabulary)
    assert "badly" not in capsys.readouterr().err
    greek = write_lines(tmp_path / "greek.txt", [f"the καλημέρα {word}" for word in WORDS])
    for _ in range(2):
        opened([text, greek], tokenizer=vocabulary)
        assert f"suits {greek} badly: 1.0 tokens per word, {8 * len(WORDS)} characters lost" in capsys.readouterr().err


def test_the_cache_is_reused_until_a_file_changes(text, cache, capsys):
    first = opened(text)
    capsys.readouterr()
    assert opened(text, corpus_weights=5).fingerprint == opened(text, first.tokenizer).fingerprint == first.fingerprint
    assert "Preparing" not in capsys.readouterr().err
    (entry,) = cache.iterdir()
    (entry / "train.ends").unlink()
    assert opened(text).fingerprint == first.fingerprint
    write_lines(text, sentences(300, 1))
    assert opened(text).fingerprint != first.fingerprint


def test_ranks_that_start_together_prepare_once(tmp_path, text, cache):
    (tmp_path / "script.py").write_text(ONE_RANK)
    command, environment = [sys.executable, tmp_path / "script.py", text], os.environ | {"OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen(command, env=environment, **pipes) for _ in range(2)]
    outputs, messages = zip(*(rank.communicate() for rank in ranks), strict=True)
    assert outputs[0] == outputs[1] != ""
    assert "".join(messages).count("Training a") == len(list(cache.iterdir())) == 1


def test_killed_runs_resume_to_the_same_bytes(tmp_path):
    write_lines(tmp_path / "in/a.jsonl", ["{", *(json.dumps({"text": line}) for line in sentences(200)), "{"])
    write_lines(tmp_path / "in/b.txt", [" ".join(sentences(200, 1))])
    sources = [tmp_path / "in", write_lines(tmp_path / "c.txt", sentences(100, 2))]
    assert prepare(sources, tmp_path / "whole", skip_bad_lines=True)["skipped"] == 2

    def run_until_write(number):
        command = [sys.executable, "-c", KILLED_RUN, str(number), tmp_path / "resumed", *sources]
        return subprocess.run(command, capture_output=True, text=True)

    # The kills fall inside a file, inside the long line, and while splitting.
    kills = 0
    while (run := run_until_write(17 + 2 * kills)).returncode == -signal.SIGKILL:
        kills += 1
        assert kills < 10
        with pytest.raises(InputError, match="not fully prepared"):
            opened(tmp_path / "resumed")
    assert kills >= 3
    assert "Resuming after" in run.stderr
    assert "Training a" not in run.stderr
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "holds no text"), (b" \n\n", "holds no text"), (b"the cook\n\xff\n", r"bad, line 2: .*--skip-bad-lines")],
)
def test_bad_input_leaves_nothing_behind(tmp_path, text, vocabulary, cache, train, content, message):
    (tmp_path / "bad").write_bytes(content)
    sources, tokenizer = [text, tmp_path / "bad"], "train" if train else vocabulary
    with pytest.raises(InputError, match=message):
        prepare(sources, tmp_path / "new/out", tokenizer=tokenizer)
    with pytest.raises(InputError, match=message):
        opened(sources, tokenizer=tokenizer)
    assert not (tmp_path / "new").exists()
    assert not list(cache.iterdir())


def test_out_is_guarded(tmp_path, text, vocabulary):
    out = tmp_path / "out"
    with pytest.raises(InputError, match="something other than a prepared corpus"):
        prepare(text, tmp_path, overwrite=True)
    with FileLock(out / LOCK), pytest.raises(InputError, match="Another process"):
        prepare(text, out)
    prepare(text, out)
    write_lines(out / "notes.txt", ["mine"])
    before = contents(out)
    with pytest.raises(InputError, match="--overwrite"):
        prepare(text, out)
    with pytest.raises(InputError, match="holds no text"):
        prepare(write_lines(tmp_path / "blank", [""]), out, overwrite=True)
    assert contents(out) == before
    prepare(text, out, tokenizer=vocabulary, overwrite=True)
    assert (out / "notes.txt").read_text() == "mine\n"
    assert opened(out, tokenizer=vocabulary)


def test_out_may_lie_inside_the_corpus(tmp_path):
    folder = write_lines(tmp_path / "a.txt", sentences(50)).parent
    assert prepare(folder, folder / "out") == prepare(folder, folder / "out", overwrite=True)


def test_damage_and_newer_formats_are_found_on_opening(tmp_path, text):
    prepare(text, tmp_path / "out")
    for name in contents(tmp_path / "out"):
        copy = shutil.copytree(tmp_path / "out", tmp_path / f"without the end of {name}")
        os.truncate(copy / name, (copy / name).stat().st_size - 8)
        with pytest.raises(InputError, match=name):
            opened(copy)
    (tmp_path / "out/prepared.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="newer multicourse"):
        opened(tmp_path / "out")


def test_memory_does_not_grow_with_one_huge_line(tmp_path, vocabulary, monkeypatch):
    monkeypatch.setattr("multicourse.io.text.FRAGMENT_CHARACTERS", 1 << 14)
    monkeypatch.setattr("multicourse.pretrain.corpus.split.BLOCK_BYTES", 1 << 14)
    monkeypatch.setattr(tokenizing, "PIECE_LENGTH", 1 << 12)
    monkeypatch.setattr(tokenizing, "BATCH_CHARACTERS", 1 << 13)
    monkeypatch.setattr(tokenizing, "MOST_WORKERS", 2)
    path = write_lines(tmp_path / "line", [f"the {'x' * 120} " * 100_000])
    load_tokenizer(str(vocabulary))
    tracemalloc.start()
    try:
        result = prepare(path, tmp_path / "out", tokenizer=vocabulary)
        assert (result["documents"], result["tokens"]) == (1, 200_000)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_the_command_prepares_the_demo_corpus(tmp_path):
    command = [sys.executable, "-m", "multicourse", "prepare", "--json"]
    result = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)
    assert result["held_out_tokens"] >= 20_000
    assert result["out"].startswith("runs")
    assert opened(tmp_path / result["out"]).is_demo


def test_settings_and_source_checks_import_nothing_heavy():
    script = (
        "import sys, multicourse.pretrain.corpus.sources; print({'numpy', 'torch', 'tokenizers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("options", [{"encoding": "klingon"}, {"corpus_weights": "1,0"}, {"held_out_share": 0.9}])
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=next(iter(options)).replace("_", "-")):
        CorpusSettings(**options)


def test_a_change_that_keeps_size_and_time_is_noticed_and_a_touch_is_none(text, vocabulary, cache):
    settings, first = CorpusSettings(corpus=text, tokenizer=vocabulary), opened(text, tokenizer=vocabulary)

    def has_changed():
        return corpus_has_changed(settings, first.tokenizer, first.fingerprint, first.stamp)

    shutil.rmtree(cache)
    assert not has_changed()
    assert not cache.exists()
    text.touch()
    assert not has_changed()
    before = text.stat()
    text.write_bytes(text.read_bytes().replace(b"baker", b"stone"))
    os.utime(text, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert has_changed()
    text.unlink()
    assert not has_changed()


@pytest.mark.parametrize("most", [7, 700, 1003])
def test_max_tokens_keeps_the_start_of_each_source(tmp_path, vocabulary, monkeypatch, most):
    monkeypatch.setattr(tokenizing, "BATCH_CHARACTERS", 500)
    monkeypatch.setattr(tokenizing, "MOST_WORKERS", 1)
    long = write_lines(tmp_path / "long.txt", ["the cook sings ."] * 1000)
    long.write_bytes(long.read_bytes() + b"never read: \xff")
    sources = [long, write_lines(tmp_path / "short.txt", ["a river", "old bread"])]
    result = prepare(sources, tmp_path / "out", tokenizer=vocabulary, max_tokens=most)
    assert [source["tokens"] for source in result["sources"]] == [most, 4]
    assert result["sources"][0]["documents"] == -(-most // 4)
    assert prepare(long, tmp_path / "trained", max_tokens=most)["tokens"] == most
    with pytest.raises(InputError, match="already prepared"):
        opened(tmp_path / "out", max_tokens=5)


def write_shards(folder, seed):
    write_lines(folder / "README.md", ["A data set."])
    for shard in range(3):
        table = pyarrow.table({"text": ["", *sentences(99, seed + shard)]})
        parquet.write_table(table, folder / f"train-0000{shard}-of-00003.parquet", row_group_size=30)
    return folder


@pytest.mark.parametrize("new_commit", [False, True])
def test_a_broken_stream_resumes_unless_the_data_set_has_changed(tmp_path, vocabulary, monkeypatch, new_commit):
    monkeypatch.setattr(tokenizing, "BATCH_CHARACTERS", 500)
    monkeypatch.setattr(tokenizing, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(tokenizing, "MOST_WORKERS", 1)
    monkeypatch.setattr(readers, "ROWS_BETWEEN_POSITIONS", 16)
    rows_read, all_records, options = [], readers.data_set_records, {"tokenizer": vocabulary, "streaming": True}

    def breaking_once(*arguments, **named):
        for record in all_records(*arguments, **named):
            rows_read.append(record.line)
            if len(rows_read) == 190:
                raise MulticourseError("The connection broke.")
            yield record

    monkeypatch.setattr(readers, "data_set_records", breaking_once)
    with serving(tmp_path, main=write_shards(tmp_path / "first", 0)) as hub:
        with pytest.raises(MulticourseError, match="connection"):
            prepare(NAME, tmp_path / "resumed", **options)
        if new_commit:
            hub.revisions["main"] = write_shards(tmp_path / "second", 10)
        prepare(NAME, tmp_path / "resumed", **options)
        assert rows_read[190] == 1 if new_commit else rows_read[190] > 128
        prepare(NAME, tmp_path / "whole", **options)
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")


@pytest.mark.parametrize("most_bytes", [100, 8000])  # while saving the tokenizer, and the tokens
def test_a_failure_to_write_is_one_line_and_can_be_resumed(tmp_path, text, vocabulary, capsys, most_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(MulticourseError, match=r"^Cannot write \S*out: [^\n]*$"):  # noqa: PT012
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
        try:
            prepare(text, tmp_path / "out", tokenizer=vocabulary)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert prepare(text, tmp_path / "out", tokenizer=vocabulary)["documents"] == 300


@pytest.mark.parametrize("theirs", ["prepared.json", ".preparing/notes/a.txt"])
def test_another_tools_folder_is_not_taken_for_ours(tmp_path, text, theirs):
    out = tmp_path / "out"
    for name in (theirs, "tokenizer.json"):
        write_lines(out / name, ['{"format": 1}'])
    before = contents(out)
    with pytest.raises(InputError, match="something other than a prepared corpus"):
        prepare(text, out, overwrite=True)
    assert contents(out) == before


def test_inputs_inside_out_are_read_and_never_replaced(tmp_path, text):
    out = tmp_path / "out"
    prepare(text, out)
    mine = shutil.copy(text, out / "mine.txt")
    assert prepare(out / "*", out, overwrite=True)["documents"] == 300
    assert mine.read_bytes() == text.read_bytes()
    for corpus, tokenizer in [(out / "tokenizer_config.json", None), (text, out), (text, out / "tokenizer.json")]:
        with pytest.raises(InputError, match="would replace the input"):
            prepare(corpus, out, tokenizer=tokenizer, overwrite=True)


@pytest.mark.parametrize("english", [0, 2000], ids=["by offsets", "by lengths"])
def test_lost_text_is_counted_in_characters(tmp_path, capsys, english):
    lines = ["ฝนตก ฝนตก", "ตกฝน" * 30, *sentences(english)]  # WordPiece drops a word of over 100 characters
    result = prepare(write_lines(tmp_path / "a.txt", lines), tmp_path / "out", tokenizer_kind="wordpiece")
    assert (result["lost_characters"], result["characters"]) == (120, len("".join("".join(lines).split())))
    assert ("badly" in capsys.readouterr().err) == (not english)
