import csv
import gzip
import io
import json

import datasets
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, ipc, parquet

from multicourse.errors import InputError
from multicourse.io import text as textfiles
from multicourse.io.records import MissingColumnError
from multicourse.io.tables import read_table, table_kind
from multicourse.io.text import open_input

TEXTS = ["Crème, brûlée; and more.", 'She said "no".', "Two\nlines."]
cells = st.text(st.sampled_from("ab é,;|\"'\\\n{}"), max_size=12).map(lambda text: f"x{text}")


def as_csv(rows, **options):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(rows[0]), **options)
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def texts_of(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [record.values["text"] for record in read_table(path, ["text"], **options)]


@given(
    texts=st.lists(cells, min_size=1),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    header=st.sampled_from(["text", "TEXT", "Text "]),
    title=st.sampled_from(["", "Export of May\n\n", "sep=;\n", "Text\n"]),
    others=st.sampled_from([["id"], ["id", "label"]]),
    name=st.sampled_from(["a.csv", "a.TSV", "a.txt", "a"]),
)
def test_what_the_csv_module_writes_is_read_back(
    tmp_path_factory, texts, separator, quoting, header, title, others, name
):
    rows = [dict.fromkeys(others, "1") | {header: text} for text in texts]
    content = title + as_csv(rows, delimiter=separator, quoting=quoting)
    assert texts_of(tmp_path_factory.getbasetemp() / name, content) == texts


@given(texts=st.lists(cells, min_size=1), name=st.sampled_from(["a.csv", "a.tsv"]))
def test_a_single_column_is_read_back(tmp_path_factory, texts, name):
    content = as_csv([{"text": text} for text in texts])
    assert texts_of(tmp_path_factory.getbasetemp() / name, content) == texts


@given(
    texts=st.lists(st.text(), min_size=1),
    layout=st.sampled_from(["lines", "array", "wrapped", "sequence"]),
    indent=st.sampled_from([None, 0, 2]),
    ascii_only=st.booleans(),
    fragment=st.sampled_from([5, 1000]),
)
def test_json_in_any_layout_is_read_back(tmp_path_factory, texts, layout, indent, ascii_only, fragment):
    rows = [{"meta": {"seen": [True, 1.5]}, "Text": text} for text in texts]
    values = {"lines": rows, "sequence": rows, "array": [rows], "wrapped": [{"version": 1, "data": rows}]}[layout]
    indent = None if layout == "lines" else indent
    content = "\n".join(json.dumps(value, indent=indent, ensure_ascii=ascii_only) for value in values)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(textfiles, "FRAGMENT_CHARACTERS", fragment)
        assert texts_of(tmp_path_factory.getbasetemp() / "shard", content) == texts


@pytest.mark.parametrize("indent", [None, 1])
def test_a_long_json_array_is_streamed_with_its_line_numbers(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(textfiles, "FRAGMENT_CHARACTERS", 1001)
    monkeypatch.setattr("multicourse.io.json_rows.MAX_RECORD_CHARACTERS", 2000)
    rows = [{"text": f"é{index}", "kept": False} for index in range(5000)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=indent))
    lines, values = zip(*read_table(tmp_path / "a.json"), strict=True)
    assert list(values) == rows
    assert lines[-1] == (1 + 4 * 5000 if indent else 1)


def test_nan_in_a_json_array_is_a_missing_value(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": 'say "a": NaN', "label": float("nan")}]))
    assert list(read_table(tmp_path / "a.json")) == [(1, {"text": 'say "a": NaN', "label": None})]


def write_arrow_stream(table, path):
    with ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather, write_arrow_stream])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_parquet_and_arrow(tmp_path, write, compress):
    path = tmp_path / "shard"
    write(pyarrow.table({"id": range(300), "Text": TEXTS * 100}), str(path))
    data = compress(path.read_bytes())
    assert texts_of(path, data) == TEXTS * 100
    with pytest.raises(MissingColumnError, match='no "body" among the fields "id", "Text"'):
        list(read_table(path, ["body"]))
    with pytest.raises(InputError, match="Cannot read"):
        texts_of(path, data[: len(data) // 2])


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather, write_arrow_stream])
def test_stored_class_names_stand_for_their_numbers(tmp_path, write):
    label = datasets.ClassLabel(names=["bad", "good"])
    features = datasets.Features(label=label, tags=datasets.List(label), count=datasets.Value("int64"))
    table = pyarrow.table({"label": [1, -1], "tags": [[0, 1], []], "count": [1, 0]}, features.arrow_schema)
    write(table, str(tmp_path / "shard"))
    assert [record.values for record in read_table(tmp_path / "shard")] == [
        {"label": "good", "tags": ["bad", "good"], "count": 1},
        {"label": None, "tags": [], "count": 0},
    ]


def test_a_tsv_without_quoting_keeps_its_quotation_marks(tmp_path):
    for texts in (['"Hello', "plain", 'world"'], ['"Yes"', 'he said "no"'], ['"Stop," she said.', "plain"]):
        content = "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)
        assert texts_of(tmp_path / "a.tsv", content) == texts


def test_a_late_quotation_mark_also_shows_that_a_tsv_has_no_quoting(tmp_path):
    texts = ["plain"] * 2000 + ['"Stop," she said.']
    assert texts_of(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)) == texts


def test_rows_are_numbered_by_line_and_padding_is_ignored(tmp_path):
    (tmp_path / "a.csv").write_text('Report;;\n;;\nid;text;\n1;"a\nb";\n\n;;\nid;text;\n2;c\n')
    assert list(read_table(tmp_path / "a.csv")) == [(4, {"id": "1", "text": "a\nb"}), (9, {"id": "2", "text": "c"})]


def test_a_cell_may_be_longer_than_the_head_of_the_file(tmp_path):
    texts = ["word\n" * 100_000, "end"]
    for name, separator in (("a", ","), ("a.tsv", "\t")):
        assert (
            texts_of(tmp_path / name, as_csv([{"id": 1, "text": text} for text in texts], delimiter=separator)) == texts
        )


@pytest.mark.parametrize(
    ("name", "bad", "fault"),
    [
        ("a.csv", b"2,too,wide", "header has 2 cells and this row 3"),
        ("a.csv", b"2", "header has 2 cells and this row 1"),
        ("a.csv", b'2,"left open', "not closed"),
        ("a.csv", b"2,caf\xe9", "not valid UTF-8"),
        ("a.jsonl", b'{"text": "cut', "not valid JSON"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b"[1]", "expected a JSON object"),
        ("a.jsonl", b'{"body": "x"}', 'no "text"'),
        ("a.jsonl", b'{"text": "half \\ud83d"}', "not valid UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_line_is_named_and_costs_only_itself(tmp_path, name, bad, fault):
    above, below = (b"id,text\n1,a", b"3,c") if name == "a.csv" else (b'{"text": "a"}\n', b'{"text": "c"}')
    content, errors = b"\n".join([above, bad, below]), []
    with pytest.raises(InputError, match=f"{name}, line 3: .*{fault}"):
        texts_of(tmp_path / name, content)
    assert texts_of(tmp_path / name, on_bad_line=errors.append) == ["a", "c"]
    assert len(errors) == 1


def test_a_bad_first_line_of_json_lines_can_be_skipped(tmp_path):
    for bad in ('{"text": "cut', "# exported", "[INFO] start"):
        content = f'{bad}\n{{"text": "a"}}\n{{"text": "b"}}\n'
        assert texts_of(tmp_path / "a.jsonl", content, on_bad_line=lambda error: None) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n', "line 3: not valid JSON"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: not valid JSON"),
        ("a.csv", "Title\nid,body\n1,a\n", 'no "text" among the fields "id", "body"'),
        ("a.csv", "text,text\na,b\n", '"text" appears 2 times'),
    ],
)
def test_a_broken_table_is_explained(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        texts_of(tmp_path / name, content)


@pytest.mark.parametrize(
    "prose",
    [
        "[1] A footnote opens the file.\nMore.\n",
        '["Quoted," he said] and left.\n',
        "It holds images, text, and sound.\nOne, two, three.\n",
        "{braces} are not JSON\n",
        "One, two, three.\nFour, five, six.\n",
        "Pictures, text, and sound are stored.\nThey are indexed.\nThat is all.\n",
    ],
)
def test_prose_is_not_taken_for_a_table(tmp_path, prose):
    (tmp_path / "notes").write_text(prose)
    with open_input(tmp_path / "notes") as file:
        assert table_kind(file, ["text"]) is None


@pytest.mark.parametrize("layout", ["[{}]", "{}\n", "[\n{}\n]"])
def test_deep_nesting_is_refused_and_brackets_in_strings_are_text(tmp_path, monkeypatch, layout):
    path, text = tmp_path / "a.json", '\\"[{\\' * 200
    path.write_text(layout.format('{"text": "a", "x": ' + "[" * 101 + "]" * 101 + "}"))
    with pytest.raises(InputError, match="nested too deeply"):
        list(read_table(path))
    monkeypatch.setattr("multicourse.io.text.FRAGMENT_CHARACTERS", 7)
    path.write_text(layout.format(json.dumps({"text": text, "x": [[1]] * 200})))
    assert [record.values["text"] for record in read_table(path)] == [text]
