"""Entities are spans of characters, in any script."""

import random
import re
from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from unicodedata import normalize

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import BertTokenizer

import multicourse as mc
from multicourse import InputError
from multicourse.finetune.kinds.base import InferenceConfig
from multicourse.finetune.kinds.features import Featurizer
from multicourse.finetune.kinds.tagging import SPEC, Tagging
from multicourse.finetune.task.entities import Entity, TagScheme, entities_of, word_entities
from multicourse.finetune.task.findings import Findings
from tests.finetune.toys import quick, read, write_encoder, write_rows

# Two people, two places, and a sentence with a gap for each.
SCRIPTS = {
    "korean": (["민수", "하은이"], ["제주", "의정부"], "{}가 오늘 {}에서 온다."),
    "thai": (["อรุณ", "กมล"], ["ระยอง", "น่าน"], "{}อยู่ที่{}แล้ว"),
    "japanese": (["さくら", "田中"], ["さいたま", "京都"], "{}さんは{}にいます。"),
    "turkish": (["Ayşe", "Can"], ["İzmir", "Bodrum"], "{}'nin evi {}'de."),
    "arabic": (["سمير", "ليلى"], ["تونس", "بغداد"], "و{} يسكن ب{}"),
}


def span_rows(script, count=8, seed=0):
    (people, places, sentence), rng, rows = SCRIPTS[script], random.Random(seed), []
    for _ in range(count):
        names = {"PER": rng.choice(people), "LOC": rng.choice(places)}
        text = sentence.format(*names.values())
        spans = [[text.index(name), text.index(name) + len(name), label] for label, name in names.items()]
        rows.append({"text": text, "label": spans})
    return rows


def letter_tokenizer(texts, *pieces):
    letters = sorted(set("".join(texts)) - {" "})
    vocabulary = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *letters,
        *(f"##{letter}" for letter in letters),
        *pieces,
    ]
    return BertTokenizer(vocab={piece: at for at, piece in enumerate(vocabulary)}, do_lower_case=False)


def fitted(path, *pieces, seq_len=64):
    reader, examples = read(path)
    task = SPEC.complete_task(reader.task, examples, [])
    tokenizer = letter_tokenizer([example.texts[0] for example in examples], *pieces)
    kind = Tagging(Featurizer.for_model(tokenizer, SimpleNamespace(), seq_len), InferenceConfig(seq_len), task.labels)
    kind.fit(examples)
    return kind, task, examples


def perfect(kind, examples, asked=None):
    """What a model that had learned `examples` would say of them, or of the same texts as they are `asked`."""
    outputs = [feature.target.clip(0) for feature in kind.features(examples)]
    return kind.predictions(asked or examples, kind.features(asked or examples), outputs)


def spans_in(prediction):
    return [[entity["start"], entity["end"], entity["type"]] for entity in prediction.details["entities"]]


@pytest.mark.parametrize("seq_len", [8, 64])
@pytest.mark.parametrize("script", SCRIPTS)
def test_spans_come_back_exactly_from_raw_text(tmp_path, script, seq_len):
    rows = span_rows(script)
    kind, task, examples = fitted(write_rows(tmp_path / "a.jsonl", rows), seq_len=seq_len)
    predictions = perfect(kind, examples, [SPEC.example([row["text"]], None, task) for row in rows])
    assert list(map(spans_in, predictions)) == [row["label"] for row in rows]
    assert SPEC.scores(task, examples, predictions) == dict.fromkeys(SPEC.metrics, 1)


def test_an_entity_that_ends_inside_a_token_is_reported_and_scored_as_wrong(tmp_path):
    rows = [{"text": "제주에서 왔다", "label": [[0, 2, "LOC"]]}, {"text": "의정부로 간다", "label": [[0, 3, "LOC"]]}]
    kind, task, examples = fitted(write_rows(tmp_path / "a.jsonl", rows), "##주에")
    kind.check(examples, kind.features(examples), findings := Findings())
    predictions = perfect(kind, examples)
    assert [row.details["entities"][0]["text"] for row in predictions] == ["제주에", "의정부"]
    assert (findings, SPEC.scores(task, examples, predictions)["f1"]) == ({"widened_spans": 1}, 0.5)


def test_a_rare_span_inside_a_word_leaves_words_whole_and_gives_the_model_no_hint(tmp_path):
    rows = [{"text": "to York", "label": [[3, 7, "LOC"]]}] * 99 + [{"text": "Yorkshire", "label": [[0, 4, "LOC"]]}]
    kind, task, examples = fitted(write_rows(tmp_path / "a.jsonl", rows))
    predictions = perfect(kind, examples)
    assert (task.labels, predictions[-1].details["words"]) == (["B-LOC", "O"], ["Yorkshire"])
    assert SPEC.scores(task, examples, predictions)["f1"] == 0.99


@pytest.mark.parametrize(
    ("words", "tags", "raw", "spans"),
    [
        ("อรุณ|อยู่|ระยอง", "B-PER O B-LOC", "อรุณอยู่ระยอง", [[0, 4, "PER"], [8, 13, "LOC"]]),
        ("민|수|가| |제|주", "B-PER I-PER O O B-LOC I-LOC", "민수가 제주", [[0, 2, "PER"], [4, 6, "LOC"]]),
        ("さくら|は|東京|都", "S-PER O B-LOC E-LOC", "さくらは東京都", [[0, 3, "PER"], [4, 7, "LOC"]]),
    ],
)
def test_listed_words_teach_the_text_as_it_is_written(tmp_path, words, tags, raw, spans):
    path = write_rows(tmp_path / "a.jsonl", [{"tokens": words.split("|"), "tags": tags.split()}])
    kind, task, examples = fitted(path)
    assert perfect(kind, examples)[0].value == tags.split()
    assert spans_in(perfect(kind, examples, [SPEC.example([raw], None, task)])[0]) == spans


def test_a_tagger_of_words_splits_raw_thai_at_its_tokens():
    tokenizer, text = letter_tokenizer(["กมลมา ok"], "กมล", "##มา"), "กมลมา ok"
    kind = Tagging(Featurizer.for_model(tokenizer, SimpleNamespace(), 16), InferenceConfig(16), ["O", "B-PER"])
    examples = [SPEC.example([text], None, None)]
    (prediction,) = kind.predictions(examples, kind.features(examples), [np.array([1, 0, 0])])
    assert (prediction.details["words"], spans_in(prediction)) == (["กมล", "มา", "ok"], [[0, 3, "PER"]])


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 2), st.integers(1, 4))), st.sampled_from(["BI", "BIES"])
)
def test_entities_survive_being_written_as_tags(parts, prefixes):
    entities, end = [], 0
    for name, gap, size in parts:
        entities.append(Entity(name, end + gap, end := end + gap + size))
    tags = TagScheme([f"{prefix}-a" for prefix in prefixes]).tags(entities, [(at, at + 1) for at in range(end)])
    assert word_entities(tags) == entities
    assert {tag[0] for tag in tags} <= {*prefixes, "O"}


def marked(path, **options):
    return [[row.texts[0][start:end] for _, start, end in entities_of(row)] for row in read(path, **options)[1]]


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("has_text", [False, True])
def test_offsets_count_emoji_as_their_tool_did(tmp_path, width, has_text):
    rows = []
    for emoji, town in enumerate(["Bern", "Graz", "Porto", "Riga", "Turku", "Split"]):
        span = {"start": emoji * width + 4, "end": emoji * width + 4 + len(town), "label": "LOC"}
        rows.append({"text": f"{'🚲' * emoji} to {town} again", "spans": [span | ({"text": town} if has_text else {})]})
    assert marked(write_rows(tmp_path / "a.jsonl", rows)) == [[row["text"].split()[-2]] for row in rows]


def test_offsets_that_fit_both_counts_ask(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "🚲🚲🚲🚲🚲 Bern Graz", "label": [[11, 15, "LOC"]]}])
    with pytest.raises(InputError, match=r'"Graz".*"Bern".*--offsets characters or --offsets utf-16'):
        read(path, skip_bad_lines=True)
    assert (marked(path, offsets="characters"), marked(path, offsets="utf-16")) == ([["Graz"]], [["Bern"]])


def test_offsets_as_decimals_are_read_and_one_inside_a_letter_is_refused(tmp_path):
    row = {"text": "민수가 왔다", "label": [[0.0, "2", "PER"]]}
    assert marked(write_rows(tmp_path / "a.jsonl", [row])) == [["민수"]]
    with pytest.raises(InputError, match="cuts a letter in two"):
        read(write_rows(tmp_path / "a.jsonl", [row | {"text": normalize("NFD", row["text"])}]))


def test_a_spans_own_text_corrects_its_offsets(tmp_path):
    """A browser counts a Windows line ending as one."""
    row = {"text": "Dear\r\nall\r\nin Bern ", "label": [{"start": 12, "end": 17, "text": "Bern ", "labels": ["LOC"]}]}
    assert marked(write_rows(tmp_path / "a.jsonl", [row])) == [["Bern"]]
    with pytest.raises(InputError, match="not in its text"):
        read(write_rows(tmp_path / "a.jsonl", [row | {"text": "Dear all, now in Graz again"}]))


@given(st.integers(0, 1000), st.sampled_from(["BI", "BIES"]))
def test_the_tags_of_tokens_are_the_best_sequence_that_makes_whole_entities(seed, prefixes):
    labels, text = ["O", *(f"{prefix}-{name}" for name in "ab" for prefix in prefixes)], "가나다"
    featurizer = Featurizer.for_model(letter_tokenizer([text]), SimpleNamespace(), 8)
    kind, logits = Tagging(featurizer, InferenceConfig(8, tags_tokens=True), labels), np.zeros((1, 5, len(labels)))
    logits[0, 1:4] = np.random.default_rng(seed).normal(size=(3, len(labels)))
    entity = r"B-(.) (?:I-\1 )*" if prefixes == "BI" else r"S-. |B-(.) (?:I-\1 )*(?:E-\1 |$)"
    paths = product(range(len(labels)), repeat=3)
    valid = [path for path in paths if re.fullmatch(f"(?:O |{entity})*", "".join(f"{labels[at]} " for at in path))]
    (found,) = kind.outputs(logits, kind.features([SPEC.example([text], None, None)]))
    assert tuple(found) == max(valid, key=lambda path: logits[0, [1, 2, 3], path].sum())


@pytest.mark.parametrize(("learned", "wanted"), [(("B-a", "I-a"), ["B-a", "I-a"]), (("O", "I-a"), ["O", "I-a"])])
def test_words_get_the_best_sequence_unless_inner_tags_open_entities(learned, wanted):
    labels, example = ["O", "B-a", "I-a"], SPEC.example([["x", "y"]], None, None)
    kind = Tagging(Featurizer.for_model(letter_tokenizer(["x y"]), SimpleNamespace(), 8), InferenceConfig(8), labels)
    kind.fit([replace(example, target=learned)])
    (feature,), logits = kind.features([example]), np.zeros((1, 8, 3))
    logits[0, feature.places.tokens] = [[1, 0.9, 0], [0, 0, 2]]
    assert [labels[at] for at in kind.outputs(logits, [feature])[0]] == wanted


def test_a_korean_tagger_is_trained_scored_exported_and_learned_from(tmp_path):
    rows = span_rows("korean", 60)
    rows = [row | {"text": row["text"] + "." * at} for at, row in enumerate(rows)]
    tokenizer = letter_tokenizer([row["text"] for row in rows])
    encoder = write_encoder(tmp_path / "encoder", vocab_size=len(tokenizer), max_position_embeddings=96)
    tokenizer.save_pretrained(encoder)
    train, test = write_rows(tmp_path / "a.jsonl", rows[8:]), write_rows(tmp_path / "b.jsonl", rows[:8])
    run, onnx, out = tmp_path / "run", tmp_path / "onnx", tmp_path / "out.csv"
    assert mc.finetune_model(quick(encoder, train=train, dev=test, steps=40, out=run))["metrics"]["f1"] == 1
    mc.predict_file(mc.PredictSettings(model=run, input=test, out=out))
    scored = mc.score_predictions(mc.ScoreSettings(data=test, predictions=out))
    assert (scored["metrics"]["f1"], scored["data"]) == (1, {})
    mc.export_checkpoint(mc.ExportSettings(run=run, format="onnx", out=onnx))
    (answer,) = mc.load_predictor(onnx)(["하은이가 오늘 제주에서 온다."])
    assert [entity["text"] for entity in answer["entities"]] == ["하은이", "제주"]
    student = quick(encoder, teacher=run, unlabelled=train, dev=test, steps=40, out=tmp_path / "student")
    assert mc.finetune_model(student)["metrics"]["f1"] == 1
