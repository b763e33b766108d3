"""Metrics against worked examples and published figures, and `multicourse score`."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from multicourse import InputError, ScoreSettings, score_predictions
from multicourse.finetune.task.entities import word_entities
from multicourse.finetune.task.examples import Answer, Example, Prediction
from multicourse.finetune.task.metrics import scores
from multicourse.finetune.task.task import Task
from tests.finetune.toys import questions, reviews, write_rows


def scored(kind, truth, guesses, texts=None, **task):
    examples = [Example((text, ""), target) for text, target in zip(texts or [""] * len(truth), truth, strict=True)]
    return scores(Task(name="toy", kind=kind, **task), examples, list(map(Prediction, guesses)))


def score(**options):
    return score_predictions(ScoreSettings(**options))


def test_worked_examples():
    # Two true positives, one false positive, two false negatives and three true negatives.
    binary = scored("classification", "yyyynnnn", "yynnynnn", labels=["n", "y"])
    assert binary == pytest.approx({"accuracy": 5 / 8, "f1": 4 / 7, "mcc": 4 / (3 * 4 * 4 * 5) ** 0.5})
    assert scored("classification", "aaab", "aaaa", labels=list("ba"))["f1"] == pytest.approx((6 / 7 + 0) / 2)
    assert scored("classification", "aaab", "aaaa", labels=list("ab"), positive="a")["f1"] == pytest.approx(6 / 7)
    assert scored("classification", "aabc", "abbb", labels=list("abc"))["f1"] == pytest.approx((2 / 3 + 1 / 2 + 0) / 3)
    numbers = scored("regression", [1, 2, 3, 4], [1, 3, 2, 8])
    assert numbers == pytest.approx({"spearman": 0.8, "pearson": 10 / (5 * 29) ** 0.5, "rmse": (18 / 4) ** 0.5})
    assert scored("regression", [1, 2], [3, 3])["pearson"] == 0
    # The relevant candidates come first and third, and then second, by a tie. The last query has none.
    ranked = scored("ranking", [1, 0, 1, 1, 0, 0], [9, 8, 7, 5, 5, 1], texts="aaabbc")
    assert ranked == pytest.approx({"accuracy": 0.5, "mrr": 0.75, "map": (5 / 6 + 1 / 2) / 2})
    tags = scored("tagging", [["B-A", "I-A", "O", "B-B"]], [["B-A", "B-A", "O", "B-B"]])
    assert tags == pytest.approx({"f1": 0.4, "precision": 1 / 3, "recall": 0.5, "accuracy": 0.75})


def test_entities_in_each_scheme():
    assert word_entities(["I-A", "I-A", "B-A", "I-B", "O", "I-B"]) == [
        ("A", 0, 2),
        ("A", 2, 3),
        ("B", 3, 4),
        ("B", 5, 6),
    ]
    assert word_entities(["S-A", "B-A", "E-A", "U-B", "B-B", "L-B"]) == [
        ("A", 0, 1),
        ("A", 1, 3),
        ("B", 3, 4),
        ("B", 4, 6),
    ]


def test_an_entity_that_is_cut_short_is_wrong_in_every_scheme():
    for inside, last in ("ME", "IE", "IL", "II"):
        truth, guess = [f"{tag}-A" for tag in ("B", inside, inside, last)], ["B-A", f"{inside}-A", f"{last}-A", "O"]
        assert (scored("tagging", [truth], [guess])["f1"], scored("tagging", [truth], [truth])["f1"]) == (0, 1)
    assert scored("tagging", [list("BIOB")], [list("BBOB")])["f1"] == pytest.approx(0.4)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abd")), min_size=1, max_size=30))
@pytest.mark.filterwarnings("ignore")
def test_class_scores_are_scikit_learns(pairs):
    truth, guesses = zip(*pairs, strict=True)
    assert scored("classification", truth, guesses) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, guesses),
            "f1": metrics.f1_score(truth, guesses, average="macro"),
            "mcc": metrics.matthews_corrcoef(truth, guesses),
        }
    )


def test_memory_follows_the_rows_and_not_the_square_of_the_labels():
    labels = list(map(str, range(5000)))
    tracemalloc.start()
    try:
        assert scored("classification", labels, labels)["mcc"] == 1
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_answers_in_a_script_without_spaces_are_compared_by_characters():
    task, context = Task(name="toy", kind="qa"), "这家店在一九九八年由三位老师开办。"
    examples = [Example(("", context), (Answer(text, None),)) for text in ("一九九八年", "三位老师")]
    found = scores(task, examples, [Prediction("一九九八年。"), Prediction("老师")])
    assert found == pytest.approx({"exact": 50, "f1": 100 * (1 + 2 / 3) / 2})
    english = Example(("", "Its name was written 大都 in those years."), (Answer("大都", None),))
    assert scores(task, [english], [Prediction("大")])["f1"] == 0


def test_answers_are_compared_as_in_the_official_script():
    truth = [(Answer("the Red Sea", None), Answer("sea", None)), (Answer("Oslo, Norway", None),), (), ()]
    assert scored("qa", truth, ["red sea!", "in Oslo", "", "x"]) == pytest.approx(
        {"exact": 50, "f1": 62.5, "HasAns_exact": 50, "HasAns_f1": 75, "HasAns_total": 2}
        | {"NoAns_exact": 50, "NoAns_f1": 50, "NoAns_total": 2}
    )


@given(
    st.lists(st.tuples(st.sampled_from(["", "x", "x y"]), st.sampled_from(["x", "z"]), st.integers(-3, 3)), min_size=1)
)
def test_the_best_threshold_is_that_of_a_plain_search_and_gives_its_score(rows):
    task = Task(name="toy", kind="qa", unanswerable=True)
    examples = [Example(("", ""), (Answer(truth, None),) * bool(truth)) for truth, _, _ in rows]

    def at(threshold):
        answers = [
            Prediction("" if none > threshold else text, {"no_answer_score": none, "best_answer": text})
            for _, text, none in rows
        ]
        return scores(task, examples, answers)

    found = at(0)
    assert found["best_f1"] == pytest.approx(max(at(threshold)["f1"] for threshold in range(-4, 4)))
    assert at(found["best_f1_thresh"])["f1"] == pytest.approx(found["best_f1"])


@pytest.mark.parametrize(
    ("task", "predictions", "exact", "f1"),
    [("squad2", "v2.0-bert-single", 78.74168, 81.77528), ("squad", "v1.1-bert-ensemble", 86.20624, 92.19558)],
)
def test_published_predictions_get_the_official_scores(real_data, task, predictions, exact, f1):
    metrics = score(
        task=task, data=real_data / "squad", predictions=real_data / f"squad/predictions/{predictions}.json"
    )["metrics"]
    assert (metrics["exact"], metrics["f1"]) == pytest.approx((exact, f1), abs=1e-5)


def test_a_missing_answer_is_wrong_and_reported(tmp_path):
    data, path = write_rows(tmp_path / "data.jsonl", questions(4)), tmp_path / "answers.json"
    path.write_text(json.dumps({"q0-0": "", "other": "x"}))
    result = score(data=data, predictions=path)
    assert (result["metrics"]["exact"], result["data"]) == (25, {"missing_predictions": 3, "extra_predictions": 1})
    path.write_text(json.dumps({"other": "x"}))
    with pytest.raises(InputError, match="None of the ids"):
        score(data=data, predictions=path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lines.txt", "1\n1\n0\n0\n"),
        ("names.txt", "Positive\npositive\nnegative\nnegative\n"),
        ("bare.csv", "positive\npositive\nnegative\nnegative\n"),
        ("glue.tsv", "index\tprediction\n3\t0\n2\t0\n1\t1\n0\t1\n"),
        ("by-id.json", '{"0": 1, "1": 1, "3": 0, "2": 0}'),
        ("ours.csv", "sentence,label,prediction\na,0,positive\nb,0,positive\nc,0,negative\nd,0,negative\n"),
    ],
)
def test_predictions_are_read_in_every_usual_form(tmp_path, name, text):
    (tmp_path / "dev.tsv").write_text("sentence\tlabel\na\t1\nb\t0\nc\t0\nd\t0\n")
    (tmp_path / name).write_text(text)
    assert score(task="sst2", data=tmp_path / "dev.tsv", predictions=tmp_path / name)["metrics"] == {"accuracy": 0.75}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda rows: rows[1:], "has 5 predictions, and .* 6 rows"),
        (lambda rows: rows[::-1], "line 2 has another text"),
        (
            lambda rows: [row | {"prediction": at % 3} for at, row in enumerate(rows)],
            "labels are 0, 1, 2, and the data's bad",
        ),
        (lambda rows: [row | {"prediction": ""} for row in rows], "line 2: has no prediction"),
    ],
)
def test_predictions_that_do_not_fit_are_refused(tmp_path, change, complaint):
    rows = [{"text": row["text"], "prediction": row["label"]} for row in reviews(6)]
    with pytest.raises(InputError, match=complaint):
        score(
            data=write_rows(tmp_path / "data.csv", reviews(6)), predictions=write_rows(tmp_path / "p.csv", change(rows))
        )


def test_the_truth_is_never_taken_for_the_prediction(tmp_path):
    data = write_rows(tmp_path / "data.csv", [row | {"guessed": "good"} for row in reviews(6)])
    options = {"data": data, "predictions": data, "label_field": "label"}
    with pytest.raises(InputError, match="--prediction-field"):
        score(**options)
    assert score(**options, prediction_field="guessed")["metrics"]["accuracy"] == pytest.approx(1 / 3)


def test_predictions_have_their_own_decimal_mark(tmp_path):
    (tmp_path / "data.csv").write_text("text;score\na b;1,100\nc d;2,200\ne f;3,300\n")
    (tmp_path / "p.csv").write_text("prediction\n1.100\n2.200\n3.300\n")
    assert score(data=tmp_path / "data.csv", predictions=tmp_path / "p.csv", decimal="comma")["metrics"]["rmse"] == 0
