"""The files that labelling tools and public sets produce, and labels that a file leaves open."""

import json
import re

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from multicourse import InputError
from multicourse.finetune.data.settings import TrainingDataSettings
from multicourse.finetune.data.training_data import read_training_data
from multicourse.finetune.task.entities import split_raw_text
from multicourse.finetune.task.examples import Answer
from multicourse.io.cells import as_list
from tests.finetune.toys import questions, read, reviews, tagged, write_rows

SENTENCES = tagged(6, most=20)
TAGGED = [((" ".join(row["tokens"]),), tuple(row["tags"])) for row in SENTENCES]
WORDS = [
    (number, place, word, tag)
    for number, row in enumerate(SENTENCES)
    for place, (word, tag) in enumerate(zip(*row.values(), strict=True), 1)
]
MOODS = [((row["text"],), row["label"]) for row in reviews(9)]


def content(path, task=None, **options):
    return [(example.texts, example.target) for example in read(path, task, **options)[1]]


def labelled(path, labels, name="label", **dialect):
    rows = [{"text": row["text"], name: labels[at % len(labels)]} for at, row in enumerate(reviews(8 * len(labels)))]
    return write_rows(path, rows, **dialect)


def targets(path, task=None, **options):
    return list(dict.fromkeys(target for _, target in content(path, task, **options)))


def write_words(path, line, top="", between="\n"):
    lines = [
        (between if place == 1 and number else "") + line.format(number, place, word, tag, number if place == 1 else "")
        for number, place, word, tag in WORDS
    ]
    path.write_text(top + "\n".join(lines) + "\n", encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("name", "top", "line", "between"),
    [
        ("a.csv", "sentence_id,words,labels\n", "{0},{2},{3}", ""),
        ("a.tsv", "sentence_id\twords\tlabels\n", "{0}\t{2}\t{3}", ""),
        ("a.csv", "Sentence #;Word;POS;Tag\n", "{4};{2};NN;{3}", ""),
        ("a.csv", "sentence_id, words, labels\n", "{0}, {2}, {3}", ""),
        ("a.csv", "word,tag\n", "{2},{3}", "\n"),
        ("a.tsv", "", "{0}\t{2}\t{3}", ""),
        ("a.tsv", "# a source\t2020\n", "{1}\t{2}\t{3}\t-", "\n# another\n"),
        ("a.csv", "word;tag\n## s0;as written\n", "{2};{3}", "\n## s1;as written\n"),
        ("a.txt", "Tagged sample\n\n", "{2}\t{3}", "\n"),
        ("a.txt", "", "{2} NN B-NP {3}", "\n"),
    ],
)
def test_a_word_on_each_row_makes_sentences(tmp_path, name, top, line, between):
    assert content(write_words(tmp_path / name, line, top, between)) == TAGGED


def test_words_without_sentences_or_with_two_columns_of_tags_ask(tmp_path):
    with pytest.raises(InputError, match="Add a sentence_id column, or an empty row"):
        read(write_words(tmp_path / "a.csv", "{2},{3}", "word,tag\n", ""))
    path = write_words(tmp_path / "a.tsv", "{1}\t{2}\t{3}\tB-ANY")
    with pytest.raises(InputError, match="--label-field 3 or --label-field 4"):
        read(path)
    assert content(path, label_field="3") == TAGGED


def test_bmes_tags_are_read(tmp_path):
    (tmp_path / "a.txt").write_text("去 O\n北 B-LOC\n海 M-LOC\n道 E-LOC\n\n京 S-LOC\n", encoding="utf-8")
    assert targets(tmp_path / "a.txt") == [("O", "B-LOC", "M-LOC", "E-LOC"), ("S-LOC",)]


def test_lists_as_the_datasets_library_writes_them_to_csv(tmp_path):
    for name, rows in {"tags": SENTENCES, "questions": questions(6)}.items():
        if name == "questions":
            keys = ("text", "answer_start")
            rows = [row | {"answers": {key: [one[key] for one in row["answers"]] for key in keys}} for row in rows]
        datasets.Dataset.from_list(rows).to_csv(tmp_path / f"{name}.csv")
        assert content(tmp_path / f"{name}.csv") == content(write_rows(tmp_path / f"{name}.jsonl", rows))
    assert as_list("[0 3\n 4]") == [0, 3, 4]
    assert as_list("""['a' "it's" '...' ',']""") == ["a", "it's", "...", ","]
    assert as_list("['a' ... 'z']") is None


def label_studio(text, *values):
    return {"data": {"text": text}, "annotations": [{"result": [{"value": value} for value in values]}]}


SPAN_LAYOUTS = {
    "doccano": lambda text, spans: {"text": text, "label": spans, "Comments": []},
    "doccano with relations": lambda text, spans: {
        "text": text,
        "entities": [{"id": 1, "start_offset": start, "end_offset": end, "label": name} for start, end, name in spans],
    },
    "prodigy": lambda text, spans: (
        {"text": text, "answer": "accept", "tokens": [{"text": word} for word in text.split()]}
        | ({"spans": [{"start": start, "end": end, "label": name} for start, end, name in spans]} if spans else {})
    ),
    "label studio": lambda text, spans: label_studio(
        text, *({"start": start, "end": end, "labels": [name]} for start, end, name in spans)
    ),
}


@pytest.mark.parametrize("layout", SPAN_LAYOUTS.values(), ids=SPAN_LAYOUTS)
def test_character_spans_become_tags(tmp_path, layout):
    rows = [layout("No one.", []), layout("Ada Berg's Oslo-based firm.", [[0, 8, "PER"], [11, 15, "LOC"]])]
    assert targets(write_rows(tmp_path / "a.jsonl", rows)) == [
        ("O", "O", "O"),
        ("B-PER", "I-PER", "O", "B-LOC", "O", "O", "O", "O"),
    ]
    assert read(tmp_path / "a.jsonl")[0].findings == {}
    reader, (example,) = read(write_rows(tmp_path / "c.jsonl", [layout("Osloite firm", [[0, 4, "LOC"]])]))
    assert (example.target, reader.findings) == (("B-LOC", "O", "O"), {})
    assert example.words == ((0, 4), (4, 7), (8, 12))
    with pytest.raises(InputError, match="overlap"):
        read(write_rows(tmp_path / "b.jsonl", [layout("Oslo Hall", [[0, 4, "LOC"], [0, 9, "ORG"]])]))


@pytest.mark.parametrize(
    "layout",
    [
        lambda text, label: {"text": text, "label": [label]},
        lambda text, label: {"text": text, "cats": {name: float(name == label) for name in ("good", "bad", "fair")}},
        lambda text, label: {"text": text, "accept": [label], "answer": "accept"},
        lambda text, label: label_studio(text, {"choices": [label]}),
    ],
    ids=["doccano", "spacy", "prodigy", "label studio"],
)
def test_classes_from_labelling_tools(tmp_path, layout):
    (tmp_path / "a.json").write_text(json.dumps([layout(text, label) for (text,), label in MOODS]))
    assert content(tmp_path / "a.json") == MOODS


def test_rows_that_were_rejected_or_are_disputed_teach_nothing(tmp_path):
    rows = [{"text": "soup", "label": "good", "answer": answer} for answer in ("accept", "reject", "ignore")]
    assert [target for _, target in content(write_rows(tmp_path / "a.jsonl", rows))] == ["good", None, None]
    task = label_studio("soup", {"choices": ["good"]})
    task["annotations"] += label_studio("soup", {"choices": ["bad"]})["annotations"]
    with pytest.raises(InputError, match="disagree"):
        read(write_rows(tmp_path / "b.jsonl", [task]))
    task["annotations"][1]["ground_truth"] = True
    assert targets(write_rows(tmp_path / "b.jsonl", [task])) == ["bad"]


def test_fasttext_lines_and_a_folder_for_each_class(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"__label__{label} {text}\n" for (text,), label in MOODS), encoding="utf-8")
    assert content(tmp_path / "a.txt") == MOODS
    for number, ((text,), label) in enumerate([*MOODS, (("soup",), "unsup")]):
        (tmp_path / "set/train" / label).mkdir(parents=True, exist_ok=True)
        (tmp_path / "set/train" / label / f"{number}.txt").write_text(text + "\n", encoding="utf-8")
    (tmp_path / "set/train/good/.DS_Store").write_bytes(b"\0\1")
    assert sorted(content(tmp_path / "set/train")) == sorted(MOODS)
    data = read_training_data(TrainingDataSettings(data=tmp_path / "set"), None)
    assert len(data.train) + len(data.dev["dev"]) == 9


@pytest.mark.parametrize(
    "labels",
    [
        ["0", "2", "4", "0,3", "1", "2,5"],
        ["0", "1,2,3", "2"],
        ["late", "torn", "late|torn"],
        ["a; b", "b; c", "c; a"],
        ["a", "b", "a b"],
    ],
    ids=str,
)
def test_joined_labels_are_never_taken_for_one_label_or_a_number(tmp_path, labels):
    path = labelled(tmp_path / "a.tsv", labels, delimiter="\t")
    several = [tuple(sorted(re.findall(r"\w+", label))) for label in labels]
    if "late|torn" in labels:  # its parts also stand alone
        assert targets(path) == several
    else:
        with pytest.raises(InputError, match=r"several labels in a row.*--kind multilabel.*--kind classification"):
            read(path)
    assert targets(path, kind="multilabel") == several
    assert targets(path, kind="classification") == labels


def test_what_only_looks_like_several_labels(tmp_path):
    for labels in (["Yes, fully", "Yes, partly", "No"], ["good", "very good", "Food/Drink"]):
        assert targets(labelled(tmp_path / "a.csv", labels)) == labels
    assert targets(labelled(tmp_path / "a.csv", ["3", "3,5", "4"])) == [3, 3.5, 4]
    assert targets(labelled(tmp_path / "a.csv", ["3", "3,2", "4"], "score")) == [3, 3.2, 4]
    assert targets(labelled(tmp_path / "a.csv", ["3", "3,2", "4"]), decimal="comma") == [3, 3.2, 4]
    with pytest.raises(InputError, match="--kind multilabel, or keep one label in each row"):
        read(labelled(tmp_path / "a.jsonl", [["a"], ["a", "b"]]), kind="classification")


@pytest.mark.parametrize(
    ("labels", "merged"), [(["CO", "Co", "NO"], ["CO", "NO"]), (["250", "250.0", "250.00", "401.9"], ["250", "401.9"])]
)
def test_labels_that_are_alike_are_one_only_if_the_user_says_so(tmp_path, labels, merged):
    path = labelled(tmp_path / "a.csv", labels, "category")
    with pytest.raises(InputError, match=r"--similar-labels merge.*--similar-labels keep"):
        read(path)
    assert (targets(path, similar_labels="keep"), targets(path, similar_labels="merge")) == (labels, merged)
    (tmp_path / "task.yaml").write_text(json.dumps({"kind": "classification", "labels": labels}))
    assert targets(path, str(tmp_path / "task.yaml")) == labels


def test_slips_and_spreadsheets_make_no_class(tmp_path):
    assert targets(labelled(tmp_path / "a.csv", ["1.0", "0.0", "#N/A"])) == ["1", "0", None]
    assert targets(labelled(tmp_path / "a.csv", ["good"] * 11 + ["GOOD", "not bad", "not_bad", "NA"])) == [
        "good",
        "not bad",
        "NA",
    ]


def test_a_point_that_may_group_thousands_asks_and_is_never_skipped(tmp_path):
    path = labelled(tmp_path / "a.csv", ["1.137", "2.150", "3.163"], "price", delimiter=";")
    with pytest.raises(InputError, match="--decimal point or --decimal comma"):
        read(path, skip_bad_lines=True)
    assert (targets(path, decimal="comma")[0], targets(path, decimal="point")[0]) == (1137, 1.137)


def test_a_dev_set_without_entities_is_refused_before_training(tmp_path):
    dev = write_rows(tmp_path / "dev.jsonl", [{"tokens": ["the", "soup"], "tags": ["O", "O"]}])
    settings = TrainingDataSettings(train=write_rows(tmp_path / "train.jsonl", SENTENCES), dev=dev)
    with pytest.raises(InputError, match=r"no entity.*--metric accuracy"):
        read_training_data(settings, None)
    assert read_training_data(settings.replace(metric="accuracy"), None).task.scored_by[0] == "accuracy"


@pytest.mark.parametrize(
    "words",
    [
        "Ada|'s| |soup|.",
        "Oslo|\u2013|Lima|\u2014|Rome|,|Bern|/|Graz",
        "O'Neil| |of| |AT&T|,| |Saint-Denis|,| |paid| |$|1,250.50",
        "(|東|京|の|ホテル|)|。",
    ],
)
def test_raw_text_is_split_where_entities_end(words):
    text = words.replace("|", "")
    assert [text[start:end] for start, end in split_raw_text(text, split_hyphens=False)] == words.replace(
        "|", " "
    ).split()


@given(st.text(), st.booleans())
def test_raw_words_cover_all_but_the_spaces(text, split_hyphens):
    assert "".join(text[start:end] for start, end in split_raw_text(text, split_hyphens=split_hyphens)) == "".join(
        text.split()
    )


def test_raw_text_is_split_at_hyphens_if_the_training_data_was(tmp_path):
    rows = [{"tokens": [*row["tokens"], "-", "soup"], "tags": [*row["tags"], "O", "O"]} for row in SENTENCES]
    for name, sentences, count in (("a", SENTENCES, 1), ("b", rows, 3)):
        task = read_training_data(
            TrainingDataSettings(train=write_rows(tmp_path / f"{name}.jsonl", sentences)), None
        ).task
        assert len(task.as_hint().spec.example(["Oslo-based"], None, task.as_hint()).words) == count


def test_the_hubs_mrqa_has_domains_and_offsets_from_before_it_was_stripped(tmp_path):
    found = {"text": ["Ada Berg"], "char_spans": [{"start": [2], "end": [9]}]}
    row = {
        "qid": "a",
        "question": "Who?",
        "context": "Ada Berg sang",
        "answers": ["Ada Berg"],
        "detected_answers": found,
    }
    examples = read(write_rows(tmp_path / "a.jsonl", [row | {"subset": name} for name in ("NewsQA", "SQuAD")]), "mrqa")[
        1
    ]
    assert [example.source.rpartition(": ")[2] for example in examples] == ["NewsQA", "SQuAD"]
    assert examples[0].target == (Answer("Ada Berg", (0, 8)),)


def test_the_hubs_hidden_numbers_and_scitails_other_names(tmp_path):
    pair = {"sentence1": "a", "sentence2": "b"}
    with pytest.raises(InputError, match="has no labels"):
        read(write_rows(tmp_path / "a.jsonl", [pair | {"label": -1.0}] * 2), "stsb")
    rows = [pair | {"gold_label": label, "annotator_labels": [label]} for label in ("entailment", "neutral")]
    assert targets(write_rows(tmp_path / "b.jsonl", rows), "scitail") == ["entails", "neutral"]
