import codecs
import csv
import datetime
import resource

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from multicourse.errors import MulticourseError
from multicourse.io.tables import read_table
from multicourse.io.writers import WRITERS, table_writer


def write(path, rows):
    with table_writer(path, {name: {type(value)} for name, value in rows[0].items()}) as write_rows:
        write_rows(rows)
    return path


def read(path):
    return [record.values for record in read_table(path)]


@given(
    texts=st.lists(st.text(st.sampled_from("'=@-+ 1é,;\"\t\n"), max_size=5).map(lambda start: f"{start}x"), min_size=1),
    suffix=st.sampled_from([".csv", ".tsv", ".json", ".jsonl"]),
)
def test_what_we_write_is_read_back_as_it_was(tmp_path_factory, texts, suffix):
    rows = [{"text": text, "=label": "a"} for text in texts]
    assert read(write(tmp_path_factory.getbasetemp() / f"rows{suffix}", rows)) == rows


def test_excel_sees_accents_and_no_formula_in_our_csv(tmp_path):
    path = write(tmp_path / "a.csv", [{"text": "=1+é", "score": -0.5}, {"text": "@shop", "score": 2}])
    assert path.read_bytes().startswith(codecs.BOM_UTF8)
    cells = list(csv.reader(path.read_text(encoding="utf-8-sig").splitlines()))
    assert cells == [["text", "score"], ["'=1+é", "-0.5"], ["'@shop", "2"]]


def test_an_apostrophe_in_a_users_file_is_text(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1,'-' is a dash\n")
    assert read(tmp_path / "a.csv") == [{"id": "1", "text": "'-' is a dash"}]


def test_postcodes_and_dates_go_through_a_workbook_unchanged(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["typed", "padded", "day", "moment"])
    book.active.append(["01067", 1067, datetime.date(2024, 3, 1), datetime.datetime(2024, 3, 1, 9, 30)])
    book.active["B2"].number_format, book.active["C2"].number_format = "00000", "dd.mm.yyyy"
    book.save(tmp_path / "in.xlsx")
    rows = read(tmp_path / "in.xlsx")
    assert list(rows[0].values()) == ["01067", "01067", "2024-03-01", "2024-03-01 09:30:00"]
    before, after = (
        [(cell.value, cell.number_format) for cell in openpyxl.load_workbook(path).active[2]]
        for path in (tmp_path / "in.xlsx", write(tmp_path / "out.xlsx", rows))
    )
    assert after == before
    assert read(write(tmp_path / "out.parquet", rows)) == read(write(tmp_path / "out.csv", rows)) == rows


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_failure_to_write_names_the_file_and_leaves_nothing(tmp_path, suffix):
    rows, limits = [{"text": str(number**9)} for number in range(2000)], resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(MulticourseError, match=rf"^Cannot write \S*out\{suffix}: [^\n]*$"):  # noqa: PT012
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            write(tmp_path / f"out{suffix}", rows)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_a_workbooks_numbers_keep_their_formats(tmp_path):
    book, cells = openpyxl.Workbook(), [(0.25, "0%"), (1200, '#,##0 "kr"'), (3.5, "General")]
    book.active.append(["share", "price", "plain"])
    for column, (value, number_format) in enumerate(cells, 1):
        book.active.cell(2, column, value).number_format = number_format
    book.save(tmp_path / "in.xlsx")
    rows = [record.values for record in read_table(tmp_path / "in.xlsx")]
    written = openpyxl.load_workbook(write(tmp_path / "out.xlsx", rows)).active[2]
    assert [(cell.value, cell.number_format) for cell in written] == cells
    assert write(tmp_path / "out.jsonl", rows).read_text() == '{"share": 0.25, "price": 1200, "plain": 3.5}\n'
