import pytest
from transformers import BertTokenizer

from multicourse import EvaluateSettings, InputError, evaluate_model, finetune_model
from tests.finetune.toys import DATA, VOCABULARY, quick, reviews, write_encoder, write_rows


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    """Its tokenizer numbers the words otherwise than the teacher's, and splits one more of them."""
    folder = write_encoder(tmp_path_factory.mktemp("student"), seed=1)
    words = [{"lovely": "love", "sep": "##ly"}.get(word, word) for word in [*VOCABULARY[:5], *VOCABULARY[:4:-1]]]
    BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(folder)
    return folder


def write_texts(path, rows):
    path.write_text("".join(f"{row.get('text') or ' '.join(row['tokens'])}\n" for row in rows), encoding="utf-8")
    return path


@pytest.mark.parametrize("kind", ["classification", "multilabel", "tagging"])
def test_a_student_learns_the_task_from_texts_alone(trained, student, tmp_path, kind):
    teacher, texts = trained(kind), write_texts(tmp_path / "texts.txt", DATA[kind](200, seed=2))
    test = write_rows(tmp_path / "test.jsonl", DATA[kind](40, seed=3))
    options = {"teacher": teacher.run, "unlabelled": texts, "test": test, "epochs": 4, "lr": 5e-3}
    summary = finetune_model(quick(student, **options, out=tmp_path / "run"))
    ours, theirs = (evaluate_model(EvaluateSettings(model=run, data=test)) for run in (tmp_path / "run", teacher.run))
    assert ours["metrics"][summary["metric"]] > 0.85
    assert summary["test"]["teacher"]["metrics"] == pytest.approx(theirs["metrics"])
    assert (summary["held_out"], "teacher" in summary["sets"]["dev"]) == (True, False)


def test_labelled_rows_join_in_but_those_that_the_teacher_saw_are_never_scored(trained, student, tmp_path):
    teacher, texts = trained("classification"), write_texts(tmp_path / "texts.txt", reviews(30, 2))
    train = write_rows(tmp_path / "train.csv", [row | {"label": row["label"].upper()} for row in reviews(12, 4)])
    settings = quick(student, teacher=teacher.run, unlabelled=texts, train=train, steps=1, out=tmp_path / "run")
    with pytest.raises(InputError, match="trained on every row"):
        finetune_model(settings.replace(dev=teacher.train))
    summary = finetune_model(settings.replace(dev=teacher.dev))
    assert (summary["train_examples"], summary["taught"], summary["held_out"]) == (42, 30, False)
    assert summary["sets"]["dev"]["teacher"]["metrics"] == pytest.approx(teacher.summary["metrics"])
    with pytest.raises(InputError, match="trained on every row"):
        evaluate_model(EvaluateSettings(model=tmp_path / "run", data=teacher.train))


def test_a_teacher_that_cannot_serve_is_refused_before_anything_is_written(trained, student, tmp_path):
    texts = write_texts(tmp_path / "texts.txt", reviews(30, 2))
    other = write_rows(tmp_path / "other.csv", [*reviews(9), {"text": "oslo", "label": "place"}])
    for complaint, options in {
        "has no head for a task": {"teacher": student},
        "is for regression": {"teacher": trained("regression").run},
        "it lacks place": {"train": other},
        "Give them with --unlabelled": {"unlabelled": []},
        "--unlabelled has 5": {"unlabelled": write_texts(tmp_path / "few.txt", reviews(5, 2))},
    }.items():
        usual = {"teacher": trained("classification").run, "unlabelled": texts, "out": tmp_path / "run"}
        with pytest.raises(InputError, match=complaint):
            finetune_model(quick(student, **usual | options))
        assert not (tmp_path / "run").exists()
