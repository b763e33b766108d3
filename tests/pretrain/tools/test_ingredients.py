import json
import shutil
import sys
from itertools import combinations

import pytest
import torch
from filelock import FileLock
from transformers import AutoModel, AutoModelForMaskedLM

from multicourse import (
    DetectSettings,
    IngredientsSettings,
    InputError,
    MulticourseError,
    PretrainSettings,
    detect_tokens,
    pretrain_encoder,
    train_ingredients,
)
from multicourse.cli import main
from multicourse.pretrain.tools.ingredient_settings import chosen_ingredients
from tests.soup.models import assert_mean, rewritten, soup, tensors
from tests.support import (
    ROOT,
    assert_identical,
    assert_same_training,
    last_state,
    logged,
    on_two_ranks,
    output_of,
    small,
    stage_of,
    start,
    stop_after,
    write_stories,
)

FIRST_LOSSES, SECOND_LOSSES = {"mlm", "slm", "rtd", "std", "itd"}, ("re-mlm", "re-slm", "re-rtd", "re-std")
QUICK = {"steps": 2, "log_every": 1, "eval_every": 100, "precision": "fp32"}


def branch(parent, out, **changes):
    return train_ingredients(IngredientsSettings(**QUICK | {"from_": parent, "out": out} | changes))


def command(parent, out, *more):
    options = ["--steps", 2, "--log-every", 1, "--eval-every", 100, "--precision", "fp32"]
    return list(map(str, ["--from", parent, "--out", out, *options, *more]))


@pytest.fixture(scope="module")
def fourteen(finished_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("fourteen") / "ingredients"
    assert branch(finished_run, out)["finished"]
    return out


def test_the_fourteen_train_every_mixed_choice_of_second_losses_and_record_their_parent(fourteen):
    trained = set()
    for name, summary in json.loads((fourteen / "summary.json").read_text())["ingredients"].items():
        losses = {key.removeprefix("loss/") for key in logged(fourteen / name)[0] if key.startswith("loss/")}
        assert losses == FIRST_LOSSES | set(name.split("+")) == set(summary["losses"])
        record = json.loads((fourteen / name / "run.json").read_text())
        assert (record["parent"]["name"], record["parent"]["step"], set(record["losses"])) == ("run", 6, losses)
        trained.add(frozenset(losses - FIRST_LOSSES))
    assert trained == {frozenset(own) for size in (1, 2, 3) for own in combinations(SECOND_LOSSES, size)}
    assert "from step 6 of the run `run`" in (fourteen / "re-mlm/encoder/README.md").read_text()


def test_a_branch_with_the_parents_losses_and_rates_retraces_the_parent(finished_run, tmp_path):
    """So it starts from the parent's weights, Adam's moments and place in the text."""
    rate = 2e-3 / 0.9 / 3  # where the parent's line stands after step 4 of 6
    branch(finished_run / "checkpoints/step-00000004", tmp_path / "out", only="all", lr=rate, warmup=0)
    torch.testing.assert_close(last_state(tmp_path / "out/all"), last_state(finished_run), rtol=1e-5, atol=1e-7)


def test_a_few_are_chosen_by_number_or_by_their_losses_in_any_order():
    assert chosen_ingredients(["14", "01", "RE-RTD+re-mlm", "1", "none"]) == [
        "re-slm+re-rtd+re-std",
        "re-mlm",
        "re-mlm+re-rtd",
        "none",
    ]
    for entry in ("0", "15", "rtd", "re-mlm+"):
        with pytest.raises(InputError, match="--only"):
            chosen_ingredients([entry])


def test_a_stopped_job_resumes_exactly_even_when_the_parent_has_moved_on(finished_run, fourteen, tmp_path):
    parent = shutil.copytree(finished_run, tmp_path / "run")
    with stop_after(1):
        assert branch(parent, tmp_path / "out", only="1,2")["unfinished"] == ["re-mlm", "re-slm"]
    with pytest.raises(InputError, match="2 of the 2 ingredients"):
        soup(tmp_path / "out", out=tmp_path / "soup")
    with pytest.raises(InputError, match=r"--steps 2 \(now 3\)"):
        branch(parent, tmp_path / "out", only="1,2", steps=3)
    with pytest.raises(InputError, match="another --step"):
        branch(parent, tmp_path / "out", only="1,2", step=4)
    with pytest.raises(InputError, match="is an ingredient"):
        pretrain_encoder(PretrainSettings.load(tmp_path / "out/re-mlm/config.yaml", out=tmp_path / "out/re-mlm"))

    shutil.rmtree(parent / "checkpoints")
    with stop_after(None) as steps:
        assert branch(parent, (tmp_path / "out").rename(tmp_path / "moved"), only="1,2")["finished"]
    assert steps == [2, 1, 2]
    for name in ("re-mlm", "re-slm"):
        assert_identical(tmp_path / "moved" / name, fourteen / name)


def test_a_job_passes_over_what_another_holds_and_may_add_ingredients(finished_run, tmp_path):
    out = tmp_path / "out"
    assert branch(finished_run, out, only="1")["finished"]
    (out / "re-slm").mkdir()
    with FileLock(out / "re-slm/.lock"), stop_after(None) as steps:
        summary = branch(finished_run, out, only="1,2,3")
        with pytest.raises(InputError, match="Another job is using"):
            branch(finished_run, out, overwrite=True)
    assert (list(summary["ingredients"]), summary["unfinished"], steps) == (["re-mlm", "re-rtd"], ["re-slm"], [1, 2])

    (out / "re-rtd/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="Leave out --only"):
        branch(finished_run, out, only="3", overwrite=True, lr=1e-5)
    with stop_after(None) as steps:
        summary = branch(finished_run, out, only="3", overwrite=True)
    assert (list(summary["ingredients"]), steps) == (["re-mlm", "re-rtd"], [1, 2])
    with stop_after(1):
        assert len(branch(finished_run, out, overwrite=True, lr=1e-5)["unfinished"]) == 14
    assert [(out / "re-rtd" / name).exists() for name in ("notes.txt", "encoder")] == [True, False]


def test_ingredients_read_the_same_text_unless_told_otherwise(finished_run, fourteen, tmp_path):
    branch(finished_run, tmp_path / "out", only="1,4", distinct_text=True)
    for folder, different in ((fourteen, 1), (tmp_path / "out", 2)):
        assert len({logged(folder / name)[0]["loss/mlm"] for name in ("re-mlm", "re-std")}) == different


def test_a_job_stops_if_another_starts_the_folder_again_before_its_first_step(finished_run, tmp_path, monkeypatch):
    def overtaken(run, *write_start):
        monkeypatch.undo()
        run.begin(*write_start)
        branch(finished_run, tmp_path / "out", only="2", lr=1e-5)

    monkeypatch.setattr("multicourse.runs.driver.Run.begin", overtaken)
    with pytest.raises(MulticourseError, match="again, with other settings"):
        branch(finished_run, tmp_path / "out", only="1")
    assert not (tmp_path / "out/re-mlm").exists()


def test_ingredients_that_diverge_are_all_tried_and_the_job_fails(finished_run, tmp_path):
    with pytest.raises(MulticourseError, match="re-mlm, re-slm diverged"):
        branch(finished_run, tmp_path / "out", only="1,2", lr=1e30, steps=12)


@pytest.mark.launch
def test_two_jobs_at_once_train_each_ingredient_once(finished_run, fourteen, tmp_path):
    script = [
        sys.executable,
        ROOT / "scripts/ingredients.py",
        *command(finished_run, tmp_path / "out", "--only", "1,2,3,4"),
    ]
    jobs = [start(script) for _ in range(2)]
    logs = "".join(job.communicate(timeout=600)[1] for job in jobs)
    assert [job.returncode for job in jobs] == [0, 0], logs
    assert logs.count("Writing to") == 4
    for name in SECOND_LOSSES:
        assert_identical(tmp_path / "out" / name, fourteen / name)
    made = output_of(
        start([sys.executable, ROOT / "scripts/soup.py", tmp_path / "out", "--out", tmp_path / "soup", "--json"])
    )
    assert [member["weight"] for member in json.loads(made)["members"]] == [0.25] * 4


@pytest.mark.launch
def test_two_ranks_train_the_same_ingredients_as_one(finished_run, fourteen, tmp_path):
    engines = {"ddp": [], "zero": ["--deepspeed", "zero2"]}
    on_two_ranks(
        *(
            ["ingredients", *command(finished_run, tmp_path / name, "--only", "2,3", *more)]
            for name, more in engines.items()
        )
    )
    for engine in engines:
        for name in ("re-slm", "re-rtd"):
            assert_same_training(tmp_path / engine / name, fourteen / name)


def test_a_parent_that_cannot_give_an_ingredient_is_refused_before_anything_is_written(corpus, finished_run, tmp_path):
    text = write_stories(tmp_path / "text.jsonl")
    pretrain_encoder(small(text, vocab_size=100, courses="rtd", steps=1, out=tmp_path / "electra"))
    with pytest.raises(InputError, match="re-slm needs the course std"):
        branch(tmp_path / "electra", tmp_path / "out")
    moved = text.rename(tmp_path / "moved.jsonl")
    with pytest.raises(InputError, match="Say with --corpus"):
        branch(tmp_path / "electra", tmp_path / "out", only="re-rtd")

    with pytest.raises(InputError, match="Say with --corpus"):
        soup(tmp_path / "electra", tmp_path / "electra", method="greedy", out=tmp_path / "out")

    config = shutil.copytree(finished_run, tmp_path / "foreign") / "config.yaml"
    config.write_text(config.read_text().replace("- itd", "- untrusted:Course"))
    with pytest.raises(InputError, match="--own-courses untrusted:Course if you trust"):
        branch(tmp_path / "foreign", tmp_path / "out")
    assert branch(finished_run, tmp_path / "out", dry_run=True)["runs"] == 14
    assert not (tmp_path / "out").exists()
    assert branch(tmp_path / "electra", tmp_path / "out", only="re-rtd", corpus=moved)["finished"]


def test_the_settings_read_back_with_the_key_from(tmp_path, capsys):
    assert main(["ingredients", "--from", "runs/mine", "--only", "3", "--print-config"]) == 0
    (tmp_path / "config.yaml").write_text(printed := capsys.readouterr().out)
    assert "\nfrom: runs/mine\n" in printed
    assert IngredientsSettings.load(tmp_path / "config.yaml") == IngredientsSettings(from_="runs/mine", only=["3"])


def test_their_soup_keeps_the_generator_and_the_heads_and_can_be_pretrained_further(fourteen, corpus, tmp_path):
    out, weights = tmp_path / "soup", list(range(1, 15))
    result = soup(fourteen, weights=weights, out=out)
    runs = [fourteen / member["name"] for member in result["members"]]
    assert (result["generator"], result["detection_heads"], result["warnings"]) == (True, True, [])
    assert "re-mlm" in result["members"][0]["losses"]
    assert_mean(AutoModel.from_pretrained(out).state_dict(), [tensors(run / "encoder") for run in runs], weights)
    assert_mean(tensors(out / "generator"), [tensors(run / "generator") for run in runs], weights)
    heads = "detection_heads.safetensors"
    assert_mean(tensors(out, heads), [tensors(run / "encoder", heads) for run in runs], weights)

    networks = stage_of(small(corpus, init_from=out)).model
    assert networks.blueprint.sharing == "tied"
    torch.testing.assert_close(networks.heads.state_dict(), tensors(out, heads))
    torch.testing.assert_close(
        networks.generator.state_dict(), AutoModelForMaskedLM.from_pretrained(out / "generator").state_dict()
    )
    assert pretrain_encoder(small(corpus, init_from=out, steps=1, out=tmp_path / "further"))["finished"]
    assert detect_tokens(DetectSettings(model=out, text="the chef"))["results"][0]["tokens"]

    bare = shutil.copytree(runs[0] / "encoder", tmp_path / "bare")
    assert not soup(bare, runs[1], out=tmp_path / "less")["generator"]


def test_with_a_runs_own_generator_the_soups_score_is_the_runs_held_out_auc(corpus, tmp_path):
    run = tmp_path / "run"
    options = {"courses": "rtd,std,itd", "steps": 60, "lr": 1e-2, "start_at_priors": True, "eval_sequences": 20}
    figures = pretrain_encoder(small(corpus, **options, out=run))["eval"]
    logged_auc = sum(figures[f"{course}/auc"] for course in ("rtd", "std", "itd")) / 3
    result = soup(run, run, corpus=corpus, sample=20, report_share=0, out=tmp_path / "soup")
    assert logged_auc > 0.54
    assert result["scores"]["soup"]["choosing"] == pytest.approx(logged_auc, abs=1e-3)  # the logged one is binned
    assert result["scores"]["winner"] == "tie"


def test_a_members_score_does_not_depend_on_its_own_generator(finished_run, corpus, tmp_path):
    other = shutil.copytree(finished_run, tmp_path / "other")
    rewritten(other / "generator", lambda own: {name: tensor * 3 for name, tensor in own.items()})
    first, second = soup(finished_run, other, method="greedy", sample=30, out=tmp_path / "soup")["members"]
    assert first["scores"] == second["scores"]
    assert first["scores"]["choosing"] != first["scores"]["reporting"]


def test_checkpoints_of_a_run_and_of_its_branch_make_a_soup(finished_run, fourteen, tmp_path):
    assert soup(finished_run / "checkpoints", fourteen / "re-mlm", out=tmp_path / "soup")["warnings"] == []
