"""What labelling tools and treebanks really write."""

import json

import pytest

from multicourse import InputError
from multicourse.finetune.data.columns import find_columns
from multicourse.finetune.data.labelled import LabelledReader
from multicourse.finetune.data.settings import ReadingSettings, TrainingDataSettings
from multicourse.finetune.data.table import open_file
from multicourse.finetune.data.training_data import read_training_data
from multicourse.finetune.task.task import Task
from tests.finetune.data.test_layouts import MOODS, content, labelled, targets
from tests.finetune.toys import read, reviews, write_rows


def studio_file(path, *questions):
    """A question is its name, its type, and its value by the number of the task."""
    tasks = []
    for number, row in enumerate(reviews(9)):
        results = [{"from_name": name, "type": kind, "value": {kind: of(number)}} for name, kind, of in questions]
        tasks.append({"id": number, "data": {"text": row["text"]}, "annotations": [{"result": results}]})
    path.write_text(json.dumps(tasks, indent=1))
    return path


TONE = ("tone", "choices", lambda at: [["calm", "angry"][at % 2]])
STARS = ("stars", "rating", lambda at: 1 + at % 3)
AREA = ("area", "taxonomy", lambda at: [["food", ["soup", "bread"][at % 2]]])
NOTE = ("note", "textarea", lambda _: ["seen"])


def test_one_of_several_questions_is_chosen_and_remembered(tmp_path):
    path = studio_file(tmp_path / "a.json", TONE, STARS, AREA, NOTE)
    with pytest.raises(InputError, match=r"--label-field tone or --label-field stars or --label-field area\.$"):
        read(path)
    assert targets(path, label_field="Tone") == ["calm", "angry"]
    assert targets(path, label_field="stars") == ["1", "2", "3"]
    assert targets(path, label_field="area") == ["food > soup", "food > bread"]
    later = LabelledReader(ReadingSettings(), read(path, label_field="tone")[0].task.as_hint(), declared=False)
    assert later.read(later.open([path]))[1].target == "angry"
    assert open_file(path, ReadingSettings(), labelled=False).columns == ["id", "text"]


def test_a_type_of_result_that_is_not_read_is_named(tmp_path):
    assert targets(studio_file(tmp_path / "a.json", NOTE, TONE)) == ["calm", "angry"]
    for questions, asked in (([NOTE], None), ([NOTE, TONE], "note")):
        with pytest.raises(InputError, match='"note" is of the type textarea'):
            read(studio_file(tmp_path / "a.json", *questions), label_field=asked)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize(
    ("cells", "wanted"),
    [
        (["hot", "wet, cold", {"choices": ["hot", "dry"]}], [("hot",), ("wet, cold",), ("dry", "hot")]),
        ([[{"rating": 1}], [{"rating": 5}]], ["1", "5"]),
        ([[{"taxonomy": [["a", "b"]]}], [{"taxonomy": [["c"]]}]], ["a > b", "c"]),
    ],
)
def test_label_studios_flat_exports(tmp_path, suffix, cells, wanted):
    cells = [cell if isinstance(cell, str) or suffix != ".csv" else json.dumps(cell) for cell in cells]
    rows = [
        {"Annotation ID": at, "annotator": 1 + at % 2, "lead_time": 2.5, "text": text, "feel": cells[at % len(cells)]}
        for at, ((text,), _) in enumerate(MOODS)
    ]
    assert targets(write_rows(tmp_path / f"a{suffix}", rows)) == wanted


def test_doccano_joins_labels_with_a_hash_which_a_label_may_have_too(tmp_path):
    path = labelled(tmp_path / "a.csv", ["C#", "F#", "C##F#", "Go, old", "C##Go, old", "issue #4"])
    assert targets(path) == [("C#",), ("F#",), ("C#", "F#"), ("Go, old",), ("C#", "Go, old"), ("issue #4",)]
    assert targets(labelled(tmp_path / "a.csv", ["a#b", "c"]), kind="multilabel") == [("a", "b"), ("c",)]
    for labels in (["C#", "C", "F#"], ["food#price", "food#taste", "wine#price", "wine#taste"]):
        assert targets(labelled(tmp_path / "a.csv", labels)) == labels


def test_a_label_inside_an_object(tmp_path):
    rows = [{"text": text, "meta": {"by": "a", "review": {"label": label}}} for (text,), label in MOODS]
    assert content(write_rows(tmp_path / "a.jsonl", rows)) == MOODS
    rows = [{"doc": {"body": text}, "label": {"name": label, "code": 7}} for (text,), label in MOODS]
    path = write_rows(tmp_path / "b.jsonl", rows)
    with pytest.raises(InputError, match=r"--label-field label\.name or"):
        read(path, text_field="doc.body")
    assert content(path, text_field="doc.body", label_field="label.name") == MOODS


def test_entities_in_the_last_field_of_conll_u(tmp_path):
    words = [("Eva", "PROPN", "NE=B-PER"), ("Holm", "PROPN", "NE=I-PER|SpaceAfter=No"), ("!", "PUNCT", "_")]
    lines = [
        f"{at}\t{word}\t_\t{pos}\t_\tCase=Nom\t0\tdep\t_\t{misc}\n" for at, (word, pos, misc) in enumerate(words, 1)
    ]
    (path := tmp_path / "a.txt").write_text(f"# text = Eva Holm!\n{''.join(lines)}\n" * 2)
    with pytest.raises(InputError, match="--label-field upos or --label-field misc"):
        read(path)
    assert targets(path, label_field="misc") == [("B-PER", "I-PER", "O")]
    assert targets(path, label_field="upos") == [("PROPN", "PROPN", "PUNCT")]
    later = LabelledReader(ReadingSettings(), read(path, label_field="misc")[0].task.as_hint(), declared=False)
    assert later.read(later.open([path]))[0].target == ("B-PER", "I-PER", "O")


@pytest.mark.parametrize("gap", ["\t", " "])
def test_comments_are_skipped_and_a_hash_or_a_space_may_be_a_word(tmp_path, gap):
    words = [("#", "O"), ("##s", "O"), ("#oslo", "B-LOC"), (" ", "O"), ("a", "O"), ("b", "O")]
    sentence = f"## row 1{gap}as it was written\n# checked\n" + "".join(f"{word}{gap}{tag}\n" for word, tag in words)
    (tmp_path / "a.tsv").write_text(f"{sentence}\n" * 3)
    assert content(tmp_path / "a.tsv") == [(("# ##s #oslo   a b",), tuple(tag for _, tag in words))] * 3


def test_codes_that_are_equal_as_numbers_ask(tmp_path):
    path = labelled(tmp_path / "a.csv", ["3.2", "3.20", "4.1"], "clause")
    with pytest.raises(InputError, match=r"both 3\.2 and 3\.20.*--kind classification"):
        read(path)
    assert targets(path, kind="classification") == ["3.2", "3.20", "4.1"]


@pytest.mark.parametrize("date", ["{} Jan 2025", "January {}, 2025", "Mon, {} Feb 2025 9:30 PM", "{}. März 2025"])
def test_a_date_in_words_is_no_text(tmp_path, date):
    rows = [{"when": date.format(day), "comment": row["text"]} for day, row in enumerate(reviews(9), 1)]
    table, task = open_file(write_rows(tmp_path / "a.csv", rows), ReadingSettings()), Task(name="a", kind="regression")
    assert find_columns(table, ReadingSettings(), task, task.spec, labelled=False).text == ["comment"]


@pytest.mark.parametrize(("labels", "lone"), [("aab", None), ("aaaaabb", None), ("aaaaabbc", 1)])
def test_a_lone_label_is_counted_before_rows_are_held_out(tmp_path, labels, lone):
    rows = [row | {"label": label} for row, label in zip(reviews(9), labels, strict=False)]
    settings = TrainingDataSettings(train=write_rows(tmp_path / "a.csv", rows), dev_share=0.5)
    assert read_training_data(settings, None).findings.get("lone_labels") == lone


@pytest.mark.parametrize("label", [[[0, 3, "PER"]], ["a", "b"]], ids=["spans", "labels"])
def test_rows_that_doccanos_user_has_not_reached_are_not_learned_as_empty(tmp_path, label):
    def export(labels):
        rows = [{"text": f"Eva {at}", "label": cell, "Comments": []} for at, cell in enumerate(labels)]
        return write_rows(tmp_path / "a.jsonl", rows)

    with pytest.raises(InputError, match=r"The last 20 rows.*Export only the approved"):
        read(export([label] * 20 + [[]] * 20))
    assert len(read(export([label, [], [], []] * 10 + [[]] * 10))[1]) == 50
    assert targets(export([["a"], ["b"]] * 10 + [[]] * 20)) == ["a", "b", None]
