"""The watch for a collapse, the masked baseline, and the check of what an encoder keeps of its words."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM

from multicourse import (
    DetectSettings,
    IngredientsSettings,
    InputError,
    ReportSettings,
    detect_tokens,
    pretrain_encoder,
    train_ingredients,
    write_report,
)
from multicourse.pretrain.monitors import (
    CollapseWatch,
    Halves,
    Pair,
    logit_std,
    matching_scores,
    score_histogram,
)
from multicourse.pretrain.wording import BASELINE, SCORE, forgetting
from tests.support import CLS, PAD, SEP, TOY_VOCABULARY, rows_of, small, stage_of


@pytest.fixture(scope="module")
def masked_run(corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("masked") / "run"
    pretrain_encoder(small(corpus, courses="mlm", architecture="mpnet", out=run))
    return run


def test_the_baselines_loss_is_stock_transformers(corpus, masked_run):
    stage = stage_of(small(corpus, courses="mlm", init_from=masked_run))
    stage.model.eval()
    batch, stock, expected = stage.batch(range(4), 0), AutoModelForMaskedLM.from_pretrained(masked_run / "generator"), 0
    each = batch.views["mlm"].corruption
    for row, documents in enumerate(each.text.documents):
        for here in (documents == number for number in range(1, int(documents.max()) + 1)):
            labels = each.original.masked_fill(~each.chosen, -100)[row, here]
            expected += stock(each.text.ids[row, here][None], labels=labels[None]).loss * (labels >= 0).sum()
    torch.testing.assert_close(stage.forward(batch, measure=False).losses, {"mlm": expected})


def test_the_baselines_encoder_is_what_was_trained(masked_run):
    encoder = AutoModel.from_pretrained(masked_run / "encoder").state_dict()
    body = AutoModelForMaskedLM.from_pretrained(masked_run / "generator").base_model.state_dict()
    torch.testing.assert_close({name: encoder[name] for name in body}, body, rtol=0, atol=0)


def test_runs_continue_each_other_with_the_right_generator(corpus, masked_run, finished_run):
    def start(source, courses):
        blueprint = stage_of(small(corpus, courses=courses, init_from=source)).model.blueprint
        return blueprint.generator.num_hidden_layers, "generator" in blueprint.inherited

    assert [start(masked_run, "mlm"), start(masked_run, "rtd"), start(finished_run, "mlm")] == [
        (2, True),
        (1, True),
        (2, False),
    ]


def test_what_needs_detection_says_so_of_the_baseline(corpus, masked_run, tmp_path):
    with pytest.raises(InputError, match="no detection heads"):
        detect_tokens(DetectSettings(model=masked_run, text="a boat"))
    with pytest.raises(InputError, match="needs the course rtd"):
        train_ingredients(IngredientsSettings(from_=masked_run, out=tmp_path / "branches"))
    with pytest.raises(InputError, match="its own generator"):
        pretrain_encoder(small(corpus, courses="mlm", generator=masked_run, out=tmp_path / "run"))
    write_report(ReportSettings(runs=[masked_run], out=tmp_path / "page.html"))
    assert "fills masks no better than token frequencies" in (tmp_path / "page.html").read_text()


def test_a_run_with_clm_exports_branches_and_reports(corpus, tmp_path):
    run = tmp_path / "run"
    changes = {"courses": "rtd,std,CLM", "schedule": "mixed", "correction_start": 0.9, "eval_sequences": 40}
    assert pretrain_encoder(small(corpus, **changes, out=run))["eval"]["loss/clm"] > 0
    branches = train_ingredients(IngredientsSettings(from_=run, only="re-rtd", steps=1, out=tmp_path / "branches"))
    assert {"loss/clm", "loss/re-rtd"} <= branches["ingredients"]["re-rtd"]["eval"].keys()
    write_report(ReportSettings(runs=[run], out=tmp_path / "page.html"))
    assert "loss/clm" in (tmp_path / "page.html").read_text()


def test_halves_are_documents_of_their_own():
    halves = Halves.split(rows_of([[list(range(10, 16))], [[20]], []], 10), TOY_VOCABULARY, range(5, 7))
    assert halves.text.ids[0].tolist() == [CLS, 10, 11, SEP, CLS, 14, 15, SEP, PAD, PAD]
    assert halves.text.documents[0].tolist() == [1, 1, 1, 1, 2, 2, 2, 2, 0, 0]
    pairs = halves.pairs(halves.text.ids[..., None])
    assert {number: pair.vectors.tolist() for number, pair in pairs.items()} == {5: [[10.5], [14.5]]}


def test_matching_tells_an_encoder_that_keeps_its_words_from_one_that_does_not():
    chance = np.random.default_rng(0)
    table = chance.normal(size=(1000, 64))
    words = [[chance.choice(np.arange(10) + 10 * row, 20) for _ in range(2)] for row in range(100)]
    keeping = matching_scores([Pair(table[np.array(each)].mean(1), each) for each in words])
    assert keeping == pytest.approx({SCORE: 1, BASELINE: 1}, abs=0.03)
    assert forgetting(keeping) is None
    for vectors, expected in ((chance.normal(size=(100, 2, 64)), 0.052), (np.ones((100, 2, 64)), 0.01)):
        lost = matching_scores([Pair(*each) for each in zip(vectors, words, strict=True)])
        assert lost[SCORE] == pytest.approx(expected, rel=0.5)  # the mean of 1 / rank, and the last rank
        assert "keeps little" in forgetting(lost)


def test_the_histogram_gives_the_logits_standard_deviation():
    logits = 3 * torch.rand(4, 500, generator=torch.Generator().manual_seed(0))
    where = logits < 2
    assert logit_std(score_histogram(logits, logits > 1, where)) == pytest.approx(logits[where].std().item(), rel=0.01)
    assert logit_std(score_histogram(logits, logits > 1, logits < 0)) is None


@pytest.mark.parametrize(
    ("stretches", "steps", "is_collapsed"),
    [
        pytest.param([(10, 0.5, 0.01), (30, 0.5, 0.03)], 400, False, id="a short run that never leaves chance"),
        pytest.param([(15, 0.5, 0.01), (25, 0.7, 1)], 10**6, False, id="a slow start"),
        pytest.param([(5, 0.7, 1), (20, 0.51, 0.2), (15, 0.6, 0.5)], 400, False, id="a generator that catches up"),
        pytest.param([(20, 0.5, 1), (2, 0.5, 0), (18, 0.7, 1)], 400, False, id="a spike"),
        pytest.param([(40, 0.5, 0)], 40, False, id="a model too narrow for the histogram"),
        pytest.param([(40, 0.525, 0.2)], 1500, False, id="a weak run"),
        pytest.param([(20, 0.7, 1), (20, 0.5, 0.01)], 400, True, id="a fall"),
        pytest.param([(1, 0.5, 0.02), (4, 0.5, 0)], 40, True, id="a fall in the first steps"),
        pytest.param([(40, 0.5, 0.1)], 10**4, True, id="a long run that never leaves chance"),
    ],
)
def test_the_alarm_tells_a_collapse_from_a_healthy_run(stretches, steps, is_collapsed):
    lines = [{"rtd/auc": auc, "rtd/logit_std": std} for count, auc, std in stretches for _ in range(count)]
    watch, shares = CollapseWatch(["rtd"]), np.linspace(0, 1, len(lines))
    alarms = [watch.look(line | {"step": share * steps}, share) for line, share in zip(lines, shares, strict=True)]
    assert any(alarms) == is_collapsed


@pytest.mark.parametrize(
    ("evaluations", "is_collapsed"),
    [
        pytest.param([(0.5, 0.001)], True, id="flat at the end"),
        pytest.param([(0.7, 1), (0.5, 0.01), (0.51, 0.01), (0.7, 1)], True, id="flat twice in a row"),
        pytest.param([(0.7, 1), (0.7, 1), (0.5, 0.3)], False, id="a generator that catches up"),
        pytest.param([(0.7, 1), (0.5, 0.001), (0.7, 1)], False, id="a spike"),
        pytest.param([(0.5, 0.1), (0.51, 0.1), (0.52, 0.1)], False, id="a slow start"),
    ],
)
def test_evaluations_show_a_collapse_that_dropout_hides_in_training(evaluations, is_collapsed):
    watch = CollapseWatch(["rtd"])
    alarms = [watch.look({"rtd/auc": 0.5, "rtd/logit_std": 0.07, "step": 1}, 0)]
    for number, (auc, std) in enumerate(evaluations, 1):
        line = {"eval/rtd/auc": auc, "eval/rtd/logit_std": std, "step": 100 * number}
        alarms.append(watch.look(line, number / len(evaluations)))
    assert any(alarms) == is_collapsed
