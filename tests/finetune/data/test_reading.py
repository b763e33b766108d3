"""Own files as people save them, and the built-in tasks' original files."""

import csv
import gzip
import json

import datasets
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from multicourse import FinetuneSettings, InputError
from multicourse.finetune.data.settings import TrainingDataSettings
from multicourse.finetune.data.training_data import read_training_data
from multicourse.finetune.task.examples import Answer, Example
from multicourse.finetune.task.subsets import hold_out, subset
from multicourse.finetune.task.task import GLUE, load_task
from multicourse.io.cells import as_number, decimal_mark
from tests.finetune.toys import DATA, prices, questions, read, reviews, tagged, write_rows, write_workbook

ROWS = [*reviews(12), {"text": 'café; "quite", =lovely\nbread', "label": "good"}]
CLEAN = [((row["text"],), row["label"]) for row in ROWS]


def content(examples):
    return [(example.texts, example.target) for example in examples]


def training_data(task=None, **options):
    return read_training_data(FinetuneSettings(model="unused", task=task or [], **options), task)


@pytest.mark.parametrize("title", ["", "Export of reviews\r\n", "Reviews, March 2024\r\n\r\n", "Reviews;;\r\n;;\r\n"])
@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spreadsheet_exports_give_the_clean_files_examples(tmp_path, title, separator, encoding):
    rows = [{"ID": at, " Text": row["text"], "LABEL": f" {row['label']} "} for at, row in enumerate(ROWS)]
    path = write_rows(tmp_path / "a.csv", rows, delimiter=separator)
    path.write_bytes((title + path.read_bytes().decode() + "\r\n").encode(encoding))
    assert content(read(path)[1]) == CLEAN


def test_other_formats_give_the_same_examples(tmp_path):
    cells = [list(row.values()) for row in ROWS]
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(json.dumps({"data": ROWS}, indent=1))
    write_rows(tmp_path / "a.jsonl", ROWS)
    write_workbook(tmp_path / "a.xlsx", notes=[["Made in March"]], rows=[["Reviews"], [], ["Text", "Label"], *cells])
    write_workbook(tmp_path / "bare.xlsx", rows=cells)
    with (tmp_path / "bare.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(cells)
    for path in tmp_path.iterdir():
        assert content(read(path)[1]) == CLEAN, path.name


def test_a_workbook_with_two_tables_asks_which(tmp_path):
    path = write_workbook(
        tmp_path / "a.xlsx", old=[["text", "label"], ["a", 1]], new=[["text", "label"], ["=b c", 2.0]]
    )
    with pytest.raises(InputError, match=r"old, new\. Choose one with --sheet"):
        read(path)
    assert content(read(path, sheet="New")[1]) == [(("=b c",), "2")]
    rows = write_rows(tmp_path / "rows.csv", reviews(9))
    with pytest.raises(InputError, match="--sheet is for a workbook"):
        read_training_data(TrainingDataSettings(train=rows, sheet="new"), None)
    book = write_workbook(tmp_path / "b.xlsx", new=[["text", "label"], ["so fine", "good"]])
    assert len(read_training_data(TrainingDataSettings(train=rows, dev=book, sheet="new"), None).train) == 9


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("очень вкусный суп", "cp1251"),
        ("był ciepły i mały", "cp1250"),
        ("とても美味しい", "shift_jis"),
        ("très bon café", "mac_roman"),
        ("très bon café", "cp1252"),
    ],
)
def test_another_encoding_is_asked_for_and_not_guessed(tmp_path, text, encoding):
    path = write_rows(tmp_path / "a.csv", [{"text": text, "label": "x"}] * 3, encoding)
    with pytest.raises(InputError, match="--encoding"):
        read(path)
    assert read(path, encoding=encoding)[1][0].texts == (text,)


@given(
    texts=st.lists(
        st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from('\n\t",;'), min_size=1),
        min_size=2,
        max_size=6,
    ),
    separator=st.sampled_from(",;\t"),
)
def test_any_text_survives_a_quoted_file(tmp_path_factory, texts, separator):
    rows = [{"label": "ab"[number % 2], "text": text} for number, text in enumerate(texts)]
    path = write_rows(tmp_path_factory.mktemp("any") / "a.csv", rows, delimiter=separator, quoting=csv.QUOTE_ALL)
    assert content(read(path)[1]) == [((row["text"],), row["label"]) for row in rows]


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_the_kind_is_found(tmp_path, kind, suffix):
    reader, examples = read(write_rows(tmp_path / f"a{suffix}", DATA[kind](20)))
    assert reader.task.kind == kind
    assert content(examples) == content(read(write_rows(tmp_path / "b.jsonl", DATA[kind](20)), kind=kind)[1])


def test_columns_are_found_by_their_cells(tmp_path):
    rows = [
        {
            "Nr": at,
            "Datum": f"{at + 1:02}.03.2024",
            "Urteil": row["label"],
            "Nachricht": row["text"],
            "Post": f"a{at}@b.c",
        }
        for at, row in enumerate(ROWS)
    ]
    assert content(read(write_rows(tmp_path / "a.csv", rows))[1]) == CLEAN
    pairs = [
        {"left": one["text"], "right": other["text"], "same": at % 2}
        for at, (one, other) in enumerate(zip(ROWS, reviews(13, 1), strict=True))
    ]
    assert read(write_rows(tmp_path / "b.csv", pairs))[0].task.text == [["left"], ["right"]]


@pytest.mark.parametrize(
    ("row", "option", "answer"),
    [
        (
            lambda at, text: {"text": text, "topic": at % 2, "sentiment": at % 3},
            "--label-field",
            {"label_field": "TOPIC"},
        ),
        (lambda at, text: {"a": text, "b": text, "c": text, "label": at % 2}, "--text-field", {"text_field": "a,c"}),
        (lambda at, text: {"text": text, "target": at * 7 % 100}, "--kind", {"kind": "regression"}),
        (lambda at, text: {"text": text, "score": f"{at % 9 + 1},{at:03}"}, "--decimal", {"decimal": "comma"}),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(tmp_path, row, option, answer):
    path = write_rows(tmp_path / "a.csv", [row(at, own["text"]) for at, own in enumerate(reviews(40))])
    with pytest.raises(InputError, match=option):
        read(path)
    assert len(read(path, **answer)[1]) == 40


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["3,5", "1,250", "4"], [3.5, 1.25, 4]),
        (["1.234,5", "1.000"], [1234.5, 1000]),
        (["1,234.5", "1,000"], [1234.5, 1000]),
        (["1\u00a0234,5", "\u22122", " 0,125 "], [1234.5, -2, 0.125]),
        (["4.750", "1.5e-3", 2.5], [4.75, 0.0015, 2.5]),
    ],
)
def test_a_column_of_numbers_has_one_decimal_mark(cells, numbers):
    assert [as_number(cell, decimal_mark(cells, "auto")) for cell in cells] == numbers


@pytest.mark.parametrize("text", ["очень вкусный суп и хлеб", "这碗汤非常好喝我们都喜欢", "η σούπα ήταν πολύ καλή"])
@pytest.mark.parametrize("name", ["text", "Отзыв"])
def test_text_in_any_script_is_found_beside_other_columns(tmp_path, text, name):
    rows = [{"author": f"name{'abc'[at % 3]}", name: f"{text}{at}", "label": at % 2, "lang": "xx"} for at in range(12)]
    assert read(write_rows(tmp_path / "a.csv", rows))[0].task.text == [[name]]


@pytest.mark.parametrize(
    "top",
    [
        [["Exportiert am", "01.02.2024"], [], ["Meinung", "Urteil"]],
        [["Umfrage", "März 2024"], ["text", "Mood"]],
        [["Exported by", "Ada"], ["Meinung", "Urteil", "Notiz"]],
        [["text", "label", "Notes\n(internal)"]],
        [["text", "label", "Other", "Other"]],
        [["What did you think of our soup?", "Mood"]],
        [["text", "good"]],
        [],
    ],
    ids=str,
)
@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_the_header_is_told_from_titles_and_from_rows(tmp_path, top, suffix):
    rows = [{"text": "a first text\nof two long lines", "label": "rare"}, *ROWS]
    cells = top + [[*row.values(), *[""] * (len(top[-1]) - 2 if top else 0)] for row in rows]
    if suffix == ".xlsx":
        write_workbook(tmp_path / "a.xlsx", rows=cells)
    else:
        with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(cells)
    assert content(read(tmp_path / f"a{suffix}")[1]) == [((row["text"],), row["label"]) for row in rows]


def test_a_row_that_holds_usual_names_is_still_a_row(tmp_path):
    lines = [f"{row['text']},{row['label']}" for row in reviews(20)]
    (tmp_path / "a.csv").write_text("\n".join([*lines[:12], "question,feedback", *lines[12:]]), encoding="utf-8")
    assert len(read(tmp_path / "a.csv")[1]) == 21


def test_numbers_that_are_codes_or_have_a_unit(tmp_path):
    def found(name, cells):
        rows = [{"text": row["text"], name: cells[at % len(cells)]} for at, row in enumerate(reviews(24))]
        return [example.target for example in read(write_rows(tmp_path / "a.csv", rows))[1][: len(cells)]]

    assert found("category", ["1.1", "2.1", "2.10"]) == ["1.1", "2.1", "2.10"]
    assert found("score", ["33%", "7 %", "12,5%"]) == [33, 7, 12.5]
    with pytest.raises(InputError, match=r"line 3: 1\.250 may have a decimal mark or a thousands mark"):
        found("price", ["950", "1.250", "12.000"])


def test_a_bad_row_is_named_or_counted(tmp_path):
    path = write_rows(tmp_path / "a.csv", [*prices(30), {"text": "soup", "price": "n/a"}])
    with pytest.raises(InputError, match=r"line 32: 'n/a' is not a number\. Mend it, or pass --skip-bad-lines"):
        read(path)
    reader, examples = read(path, skip_bad_lines=True)
    assert (len(examples), reader.findings) == (30, {"bad_lines": 1})


def test_what_is_odd_in_the_data_is_reported(tmp_path, capsys):
    odd = [{"text": " ", "label": "good"}, {"text": "soup", "label": ""}, {"text": "our soup", "label": "GOOD"}]
    train = write_rows(tmp_path / "train.csv", reviews(12) + odd)
    dev = write_rows(tmp_path / "dev.csv", [{"text": "Our  soup", "label": "bad"}, {"text": "bread", "label": "odd"}])
    data = training_data(train=train, dev=dev)
    assert data.findings == dict.fromkeys(
        ["respelled_labels", "unlabelled", "empty_texts", "unseen_labels", "overlap"], 1
    )
    assert (data.task.labels, len(data.train), len(data.dev["dev"])) == (["bad", "fair", "good"], 12, 2)
    assert "train.csv, line 14" in capsys.readouterr().err


def test_tagged_words_read_alike_in_every_layout(tmp_path):
    rows = tagged(6)
    expected = content(read(write_rows(tmp_path / "a.jsonl", rows))[1])
    write_rows(tmp_path / "a.csv", [{name: " ".join(items) for name, items in row.items()} for row in rows])
    for name, line, top in [
        ("a.txt", "{1} NN {2}", "-DOCSTART- -X- O\n\n"),
        ("a.tsv", "{1}\t{2}", "token\ttag\n"),
        ("a.conllu", "{0}\t{1}\t_\t{2}" + "\t_" * 6, "# text = x\n"),
    ]:
        sentences = [
            "\n".join(line.format(at, *pair) for at, pair in enumerate(zip(*row.values(), strict=True), 1))
            for row in rows
        ]
        (tmp_path / name).write_text(top + "\n\n".join(sentences), encoding="utf-8")
    for path in tmp_path.iterdir():
        assert content(read(path)[1]) == expected, path.name
    with pytest.raises(InputError, match="line 2: has 2 words and 1 tags"):
        read(write_rows(tmp_path / "b.jsonl", [rows[0], {"tokens": ["a", "b"], "tags": ["O"]}]))
    with pytest.raises(InputError, match="line 2: has 2 words and 0 tags"):
        read(write_rows(tmp_path / "b.jsonl", [rows[0], {"tokens": ["a", "b"], "tags": []}]))


def test_questions_read_alike_in_every_layout(tmp_path):
    rows = questions(9)
    expected = content(read(write_rows(tmp_path / "a.jsonl", rows))[1])
    assert all(texts[1][slice(*answer.span)] == answer.text for texts, answers in expected for answer in answers)
    paragraphs = [{"context": row["context"], "qas": [row | {"is_impossible": not row["answers"]}]} for row in rows]
    (tmp_path / "squad").write_text(json.dumps({"version": "v2.0", "data": [{"paragraphs": paragraphs}]}))
    as_on_hub = [
        row | {"answers": {key: [own[key] for own in row["answers"]] for key in ("text", "answer_start")}}
        for row in rows
    ]
    parquet.write_table(pyarrow.Table.from_pylist(as_on_hub), tmp_path / "a.parquet")
    typed = [
        {
            "Question": row["question"],
            "Context": row["context"],
            "Answer": "".join(own["text"] for own in row["answers"]),
        }
        for row in rows
    ]
    write_rows(tmp_path / "a.csv", typed)
    for path in tmp_path.iterdir():
        assert content(read(path)[1]) == expected, path.name


def test_an_mrqa_span_includes_its_end_and_may_differ_from_the_answer(tmp_path):
    question = {"qid": "a", "id": "b", "question": "Who?", "answers": ["the Who", "Who"]}
    found = {"detected_answers": [{"text": "the Who", "char_spans": [[6, 8]]}]}
    lines = [{"header": {"dataset": "toy"}}, {"context": "[PAR] WHO sang", "qas": [question | found]}]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, lines)).encode()))
    as_on_hub = {
        "context": "[PAR] WHO sang",
        "detected_answers": {"text": ["the Who"], "char_spans": [{"start": [6], "end": [8]}]},
    }
    for path in (tmp_path / "a.jsonl.gz", write_rows(tmp_path / "b.jsonl", [question | as_on_hub])):
        (example,) = read(path, "mrqa")[1]
        assert (example.id, example.target) == ("a", (Answer("the Who", (6, 9)), Answer("Who", (6, 9))))


def test_a_shifted_answer_is_found_again_and_a_lost_one_is_reported(tmp_path):
    def row(text, start):
        return {
            "question": "where?",
            "context": "Lima, or Limassol, or Lima",
            "answers": [{"text": text, "answer_start": start}],
        }

    path = write_rows(tmp_path / "a.jsonl", [row("Lima", 20), row("Oslo", 0)])
    data = training_data(train=path, dev=write_rows(tmp_path / "b.jsonl", questions(3)))
    assert [example.target for example in data.train] == [(Answer("Lima", (22, 26)),)]
    assert data.findings["answers_not_found"] == 1


@pytest.mark.parametrize("task", [*GLUE, "wnli"])
def test_glues_files_are_read_whole_with_quotes_as_text(glue, task):
    data = training_data(task, data=glue)
    assert [len(examples) for examples in (data.train, *data.dev.values())] == [12] * (3 if task == "mnli" else 2)
    assert data.train[0].texts[0] == '"' + reviews(1)[0]["text"]
    first = {
        "cola": "unacceptable",
        "sst2": "negative",
        "mrpc": "not_equivalent",
        "stsb": 0,
        "qqp": "not_duplicate",
        "mnli": "neutral",
        "wnli": "not_entailment",
    }
    assert data.train[0].target == first.get(task, "entailment")
    assert data.fingerprint == training_data(task, data=glue / load_task(task).folder).fingerprint


def test_rows_without_a_gold_label_and_ragged_ones_are_counted(tmp_path):
    (tmp_path / "snli.tsv").write_text("sentence1\tsentence2\tgold_label\na\tb\t-\nc\td\tneutral\n")
    (tmp_path / "qqp.tsv").write_text("id\tquestion1\tquestion2\tis_duplicate\n1\ta\tb\t0\n2\tbroken\n3\tc\td\t1\n")
    assert read(tmp_path / "snli.tsv", "snli")[0].findings == {"unlabelled": 1}
    assert read(tmp_path / "qqp.tsv", "qqp")[0].findings == {"bad_lines": 1}
    with pytest.raises(InputError, match=r'line 3: the label "neutral" is not one of the task\'s'):
        read(tmp_path / "snli.tsv", "rte")


def test_the_gold_label_is_the_last_cell_however_many_annotators_a_row_has(tmp_path):
    rows = [
        "sentence1 sentence2 label1 label2 gold_label",
        "a b neutral entailment",
        "c d" + " neutral" * 5 + " contradiction",
    ]
    (tmp_path / "a.tsv").write_text("\n".join(rows).replace(" ", "\t"))
    assert content(read(tmp_path / "a.tsv", "snli")[1]) == [(("a", "b"), "entailment"), (("c", "d"), "contradiction")]


@pytest.mark.parametrize(("task", "rows"), [("mnli", 48), ("snli", 48), ("qqp", 32)])
def test_samples_of_the_original_training_files_are_read_whole(real_data, task, rows):
    path = real_data / "glue" / task.upper() / "format_sample_train.tsv"
    labels = load_task(task).labels
    last_cells = [line.rpartition("\t")[2] for line in path.read_text(encoding="utf-8").split("\n")[1 : rows + 1]]
    assert [row.target for row in read(path, task)[1]] == [
        labels[int(own)] if own.isdigit() else own for own in last_cells
    ]


def test_questions_whose_answers_are_withheld_are_not_scored(tmp_path):
    with pytest.raises(InputError, match="has no labels"):
        read(write_rows(tmp_path / "a.jsonl", [row | {"answers": []} for row in questions(3)]))


def test_a_data_set_in_the_hubs_layout_gives_labels_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    names = ["contradiction", "neutral", "entailment"]
    rows = datasets.Dataset.from_dict({"premise": list("abcd"), "hypothesis": list("efgh"), "label": [0, 1, 2, -1]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=names))
    splits = ["train", "validation_matched", "validation_mismatched"]
    for split in splits:
        rows.to_parquet(tmp_path / f"glue/mnli/{split}-00000-of-00001.parquet")
    files = "".join(f"  - split: {split}\n    path: mnli/{split}-*\n" for split in splits)
    (tmp_path / "glue/README.md").write_text(f"---\nconfigs:\n- config_name: mnli\n  data_files:\n{files}---\n")
    datasets.DatasetDict(train=rows, validation=rows.map(lambda _: {"premise": "x"})).save_to_disk(tmp_path / "saved")

    data = training_data("mnli", data=tmp_path / "glue")
    assert ([example.target for example in data.train], list(data.dev)) == (names, ["dev", "dev_mismatched"])
    assert content(training_data(data=tmp_path / "saved").train) == content(data.train)


def test_a_task_file_finds_the_data_beside_it(tmp_path):
    write_rows(tmp_path / "rows.csv", [{"a": row["text"], "b": row["label"], "c": "x"} for row in reviews(30)])
    task = tmp_path / "moods.yaml"
    task.write_text("kind: classification\ntext: a\nlabel: b\nlabels: [good, fair, bad]\nfiles: {train: rows.csv}\n")
    data = training_data(str(task))
    assert (data.task.name, data.task.labels, len(data.train), data.held_out) == (
        "moods",
        ["good", "fair", "bad"],
        24,
        True,
    )
    task.write_text("kind: regression\nmetrics: [f1]\n")
    with pytest.raises(InputError, match=r"moods\.yaml: The metrics of regression are"):
        training_data(str(task))


LABELLED = st.lists(st.tuples(st.integers(0, 60), st.sampled_from("abc")), min_size=12, max_size=80).map(
    lambda rows: [Example((f"{label} {number}",), label, line=at) for at, (number, label) in enumerate(rows)]
)


@given(LABELLED.filter(lambda rows: len({row.texts for row in rows}) > 3))
def test_holding_out_loses_no_row_or_class_and_shares_no_text(examples):
    train, dev = hold_out(examples, "classification", None)
    assert sorted(row.line for row in train + dev) == list(range(len(examples)))
    assert {row.texts for row in train}.isdisjoint(row.texts for row in dev)
    assert {row.target for row in train} == {row.target for row in examples}


@given(LABELLED, st.integers(0, 5), st.integers(1, 4))
def test_subsets_are_nested_and_keep_every_class(examples, seed, shots):
    small, large = (subset(examples, "classification", seed, fraction=share) for share in (0.3, 0.6))
    assert set(small) <= set(large)
    assert len(large) == round(0.6 * len(examples))
    drawn = [row.target for row in subset(examples, "classification", seed, shots=shots)]
    for label in "abc":
        available = sum(row.target == label for row in examples)
        assert drawn.count(label) == min(shots, available)
        assert any(row.target == label for row in small) == bool(available)


def test_a_seed_decides_the_subset():
    examples = [Example((str(number),), "ab"[number % 2]) for number in range(100)]
    first, again, other = (subset(examples, "classification", seed, shots=5) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("task", "folder", "sizes"),
    [
        ("cola", "glue", [8551, 1043]),
        ("mrpc", "glue", [3668, 408]),
        ("stsb", "glue", [5749, 1500]),
        ("rte", "glue", [2490, 277]),
        ("snli", "glue", [10464, 9842]),
        ("scitail", "scitail", [704, 1304]),
    ],
)
def test_the_real_files_have_their_published_sizes(real_data, task, folder, sizes):
    data = training_data(task, data=real_data / folder)
    assert [len(data.train), len(data.dev["dev"])] == sizes
