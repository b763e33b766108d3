"""The commands that a run suggests must work as they are printed."""

import shlex
import shutil

import pytest

from multicourse.cli import main
from multicourse.pretrain.wording import describe_skills
from tests.finetune.toys import intents, reviews, write_rows


@pytest.fixture
def printed(encoder, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "start").symlink_to(encoder)

    def run(command):
        capfd.readouterr()
        assert main(shlex.split(command)) == 0, capfd.readouterr().err
        return capfd.readouterr().out

    return run


def suggested(output):
    return [line.removeprefix("  multicourse ") for line in output.splitlines() if line.startswith("  multicourse ")]


def test_finetune_says_how_far_it_got_and_suggests_predicting(printed, tmp_path):
    write_rows(tmp_path / "rows.csv", reviews(30))
    output = printed("finetune --model start --train rows.csv --epochs 1 --lr 1e-9 --out run")
    assert all(words in output for words in ("Training took accuracy on dev", "TF-IDF", "--unlabelled FILE"))
    printed(suggested(output)[0].replace("YOUR_FILE", "rows.csv"))


def test_multitask_suggests_the_users_own_file_with_the_options_that_it_needed(printed, glue, tmp_path):
    write_rows(tmp_path / "my reviews.csv", reviews(30), encoding="cp1252")
    tasks = f"--tasks 'rte,my reviews.csv' --data {glue} --encoding cp1252"
    output = printed(f"multitask --model start {tasks} --steps 1 --lr 1e-9 --out shared")
    assert "no better than a constant answer" in output
    assert suggested(output) == [
        f"finetune --model {model} --train 'my reviews.csv' --encoding cp1252" for model in ("shared", "start")
    ]
    printed(f"{suggested(output)[0]} --steps 1")


def test_meta_suggests_scoring_it_and_its_start_on_the_same_episodes(printed, tmp_path):
    write_rows(tmp_path / "intents.csv", intents(48))
    output = printed("meta --model start --data intents.csv --ways 2 --shots 1 --steps 1 --episodes 2 --out meta")
    assert "than guessing, which gives 0.5000" in output
    ours, start = (printed(f"{command} --episodes 2") for command in suggested(output))
    assert all("2-way 1-shot episodes of 2 classes" in scores for scores in (ours, start))


@pytest.mark.parametrize(("rows", "commands"), [(6, ["evaluate"]), (15, ["evaluate", "finetune"])])
def test_fewshot_suggests_fine_tuning_only_where_rows_can_be_held_out(printed, tmp_path, rows, commands):
    write_rows(tmp_path / "few.csv", reviews(rows))
    output = printed("fewshot --model start --train few.csv --out few")
    assert [command.split()[0] for command in suggested(output)] == commands


def test_a_soup_says_that_it_has_no_score_and_suggests_what_suits_its_head(printed, trained):
    model = trained("classification").model
    shutil.copytree(model, "copy")
    for options, command in (("--out whole", "predict"), ("--encoder-only --out body", "finetune")):
        output = printed(f"soup {model} copy {options}")
        assert "It was not scored" in output
        assert suggested(output)[0].startswith(f"{command} --model {options.split()[-1]} ")


def test_a_dry_run_and_json_have_no_closing_lines(printed, tmp_path):
    write_rows(tmp_path / "a.csv", reviews(30))
    for options in ("--dry-run", "--steps 1 --json"):
        assert "multicourse finetune" not in printed(f"multitask --model start --tasks a.csv {options}")


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({"rtd/auc": 0.7, "loss/mlm": 5}, "better than its start at detecting corruptions and filling masks."),
        ({"rtd/auc": 0.7, "loss/mlm": 7}, "at detecting corruptions, but not yet at filling masks."),
        ({"loss/mlm": 5}, "better than its start at filling masks."),
        ({"rtd/auc": 0.52, "std/auc": None, "loss/mlm": 7}, "not yet clearly better"),
    ],
)
def test_pretraining_says_what_it_has_learned(figures, words):
    assert words in describe_skills(figures, unigram_entropy=6)
