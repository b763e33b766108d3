"""One search finds the header of a CSV file and of a sheet, and asks where the file does not settle it."""

import csv
from dataclasses import replace
from itertools import product

import openpyxl
import pytest

from multicourse.io.records import Hints, UnclearHeaderError, folded
from multicourse.io.tables import read_table

HINTS = Hints(frozenset({"text", "label", "question", "feedback"}), has_header=None)
ROWS = [
    ["The kettle is sturdy, and easy to clean.", "good"],
    ["It broke within a week; never again", "bad"],
    ["Works well and came early.", "good"],
    ["Far too loud for a small flat.", "bad"],
]


@pytest.fixture(params=[",", ";", "\t", "xlsx"])
def read(request, tmp_path):
    def read(rows, hints=HINTS):
        path = tmp_path / ("a.xlsx" if request.param == "xlsx" else "a.csv")
        if request.param == "xlsx":
            book = openpyxl.Workbook()
            for row in rows:
                book.active.append(row)
            book.save(path)
        else:
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file, delimiter=request.param).writerows(rows)
        records = [record.values for record in read_table(path, hints=hints)]
        return list(records[0]), [list(values.values()) for values in records]

    return read


@pytest.mark.parametrize(
    "title",
    [[], [["Export of reviews"]], [["Text"], []], [["Exported on", "01.02.2024"], []], [["Survey", "March 2024"]]],
    ids=str,
)
@pytest.mark.parametrize("names", [["text", "label"], ["text", "good"], ["Meinung", "Urteil"], ["Any wishes?", "mood"]])
def test_the_header_is_found_below_a_title(read, title, names):
    assert read([*title, names, *ROWS]) == (names, ROWS)


@pytest.mark.parametrize(
    "first", [["great", "good"], ["This one has a label of its own.", "rare"], ["How do I descale it", "question"]]
)
def test_a_first_row_is_no_header(read, first):
    rows = [first, *ROWS, ["Is there a blue one", "question"]]
    assert read(rows) == (["1", "2"], rows)


@pytest.mark.parametrize(
    "rows", [[["great phone", "positive"], *ROWS], [["Great kettle"], ["Awful lamp"], ["Too loud, and slow"]]]
)
def test_an_unclear_first_line_asks_and_both_answers_work(read, rows):
    with pytest.raises(UnclearHeaderError, match=f'--text-field "{rows[0][0]}".*--text-field 1'):
        read(rows)
    assert read(rows, replace(HINTS, by_number=True))[1] == rows
    assert read(rows, replace(HINTS, usual_names=frozenset({folded(rows[0][0])}))) == (rows[0], rows[1:])


@pytest.mark.parametrize(
    "import_ids", [[], [['{"ImportId":"_recordId"}', '{"ImportId":"QID1"}', '{"ImportId":"QID2"}']]]
)
def test_the_further_header_rows_of_a_survey_are_skipped(read, import_ids):
    names, questions = ["ResponseId", "Q1", "Q2"], ["Response ID", "What did you think?", "And in a word?"]
    rows = [[f"R_{number}", *row] for number, row in enumerate(ROWS)]
    assert read([names, questions, *import_ids, *rows]) == (names, rows)


def test_the_index_that_pandas_writes_is_a_column(read):
    rows = [[str(number), word, "yes"] for number, word in enumerate(["kettle", "lamp"])]
    assert read([["", "thing", "liked"], *rows]) == (["unnamed (1)", "thing", "liked"], rows)


def test_a_header_with_a_year_is_no_title(read):
    rows = [["Loved it", "good"], ["Too loud", "bad"], ["Works well", "good"]]
    assert read([["Survey 2024", "Mood"], *rows]) == (["Survey 2024", "Mood"], rows)


def test_a_name_that_turns_up_among_the_words_is_still_a_name(read):
    rows = [[word, "noun"] for word in ("word", *map("".join, product("abcdefg", repeat=2)))]
    assert read([["Word", "Kind"], *rows]) == (["Word", "Kind"], rows)
