"""--check."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.preprocessing import scale

from multicourse import InputError, pretrain_encoder
from multicourse.models.tokenization import load_tokenizer
from multicourse.pretrain.check import PENALTY
from multicourse.report.health import verdict
from multicourse.report.runs import read_runs
from tests.pretrain.starts import stock_states, write_labelled
from tests.support import assert_identical, last_state, logged, small, stop_after


def refitted_score(vectors, labels, groups):
    """With a new fit for each group that is left out."""
    features = scale(torch.stack(vectors).double().numpy())
    targets = (np.array(labels)[:, None] == np.unique(labels)).astype(float)
    probe = Ridge(PENALTY * len(features))
    return average_precision_score(
        targets, cross_val_predict(probe, features, targets, groups=groups, cv=LeaveOneGroupOut())
    )


def test_the_score_of_texts_is_that_of_stock_models_and_refitted_probes(corpus, saved, tmp_path):
    start, run, file = saved(), tmp_path / "run", tmp_path / "check.csv"
    texts, labels = zip(*write_labelled(file), strict=True)
    summary = pretrain_encoder(small(corpus, init_from=start, check=file, seq_len=40, steps=2, lr=0.01, out=run))

    def score(folder):
        return refitted_score([states.mean(0) for states in stock_states(folder, texts)], labels, texts)

    comparison = summary["comparison"]
    assert [summary["eval"]["check/start"], comparison["before"]["check"]] == pytest.approx([score(start)] * 2)
    assert summary["eval"]["check/score"] == pytest.approx(comparison["trained"]["check"])
    assert comparison["after"]["check"] == pytest.approx(score(run / "encoder"))
    assert comparison["trained"]["check"] != comparison["before"]["check"]


def test_tagged_words_are_scored_a_sentence_at_a_time(corpus, saved, tmp_path):
    start, file = saved(), tmp_path / "check.conll"
    texts = list(dict.fromkeys(text.rstrip(".") for text, _ in write_labelled(tmp_path / "texts.csv", 30)))
    tags = [["B-WHO" if word in ("chef", "sailor", "painter") else "O" for word in text.split()] for text in texts]
    lines = (map("{}\t{}\n".format, text.split(), own) for text, own in zip(texts, tags, strict=True))
    file.write_text("\n".join(map("".join, lines)))
    summary = pretrain_encoder(small(corpus, init_from=start, check=file, seq_len=40, steps=1, out=tmp_path / "run"))

    vectors, groups, tokenizer = [], [], load_tokenizer(str(start))
    for text, states in zip(texts, stock_states(start, texts), strict=True):
        sizes = [len(tokenizer.tokenize(word)) for word in text.split()]
        vectors += [word.mean(0) for word in states[1:-1].split(sizes)]
        groups += [text] * len(sizes)
    assert summary["eval"]["check/start"] == pytest.approx(refitted_score(vectors, np.concatenate(tags), groups))


def test_a_new_encoder_is_followed_and_trains_as_it_would_have(corpus, finished_run, tmp_path):
    write_labelled(file := tmp_path / "check.csv")
    settings = small(corpus, check=file, eval_every=3)
    pretrain_encoder(settings.replace(out=tmp_path / "whole"))
    torch.testing.assert_close(last_state(tmp_path / "whole"), last_state(finished_run), rtol=0, atol=0)
    lines = logged(tmp_path / "whole")
    assert [line["step"] for line in lines if "eval/check/score" in line] == [3, 6]
    assert logged(finished_run)[-1].items() <= lines[-1].items()

    with stop_after(2):
        pretrain_encoder(settings.replace(out=tmp_path / "parts"))
    write_labelled(other := tmp_path / "other.csv", 70)
    for changed in (other, None):
        with pytest.raises(InputError, match="another --check"):
            pretrain_encoder(settings.replace(check=changed, out=tmp_path / "parts"))
    pretrain_encoder(settings.replace(check=file.rename(tmp_path / "moved.csv"), out=tmp_path / "parts"))
    assert_identical(tmp_path / "whole", tmp_path / "parts")

    (run,) = read_runs([str(tmp_path / "whole")])
    run.lines[-1].update({"eval/check/start": 0.6, "eval/check/score": 0.5})
    assert verdict(run).level == "doubtful"
    assert "from 0.600 to 0.500" in verdict(run).text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (None, "--check .*check.csv: no such file"),
        ([f"the meal {n},{'ab'[n % 2]}" for n in range(9)], "too small"),
        ([f"the meal {n},{'ab'[n == 0]}" for n in range(30)], "too small"),
        ([f"the meal {n},{n / 7}" for n in range(30)], "is for regression"),
    ],
    ids=["absent", "few texts", "one label", "numbers"],
)
def test_a_file_that_cannot_be_scored_is_refused_at_once(corpus, tmp_path, rows, message):
    if rows:
        (tmp_path / "check.csv").write_text("\n".join(["text,label", *rows]))
    with pytest.raises(InputError, match=message):
        pretrain_encoder(small(corpus, check=tmp_path / "check.csv", out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("batch_size", "evaluations"), [(2, 1), (512, 5)])
def test_a_run_by_the_clock_scores_the_check_midway_only_if_that_is_cheap(
    corpus, tmp_path, monkeypatch, batch_size, evaluations
):
    monkeypatch.setattr("multicourse.train.loop.Loop.progress", property(lambda loop: loop.position.step / 5))
    write_labelled(check := tmp_path / "labels.csv")
    settings = small(corpus, check=check, courses="rtd", batch_size=batch_size, eval_every=None, out=tmp_path / "run")
    pretrain_encoder(settings.replace(train_minutes=9))
    assert sum("eval/check/score" in line for line in logged(tmp_path / "run")) == evaluations
