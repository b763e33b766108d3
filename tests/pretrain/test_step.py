from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch
from transformers import AutoModel

from multicourse import PretrainSettings
from multicourse.models.packed import count_spans, encode_packed
from multicourse.pretrain.batch import Decisions
from multicourse.pretrain.model.blueprint import new_config
from tests.reference import Reference
from tests.support import compiling_with, small, stage_of, stepper_of

LOSSES = ["mlm", "slm", "rtd", "std", "itd", "re-mlm", "re-slm", "re-rtd", "re-std"]
ALL_SEVEN = "rtd,std,itd,re-rtd,re-std,clm,rep"


def roughen(networks, batch):
    """Weights far from their start, where attention is even, and heads that flag about half of the tokens."""
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in networks.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
        states = networks.eval().encode(batch.views["rtd"].corruption.text)
        for head in networks.heads.children():
            head.dense_prediction.bias -= head(states).mean()


@pytest.mark.parametrize(
    "changes",
    [
        {"architecture": "modernbert"},
        {"architecture": "modernbert", "sharing": "disentangled", "recompute_activations": True},
        {"architecture": "electra", "embedding_width": 12, "generator_width": 8},
        {"architecture": "electra", "sharing": "disentangled", "shared_head": True},
        {"architecture": "mpnet", "recompute_activations": True},
        {"architecture": "mpnet", "sharing": "none"},
        # Wide enough for our CPU kernels.
        {"architecture": "modernbert", "width": 64, "heads": 4},
        {"architecture": "electra", "width": 32, "heads": 2},
        # As on a GPU: fixed shapes, PyTorch's attention, and traced layers.
        {"architecture": "modernbert", "compile": True},
        {"architecture": "electra", "embedding_width": 12, "compile": True, "recompute_activations": True},
        {"architecture": "mpnet", "compile": True},
        {"correction_share": 0.5, "courses": ALL_SEVEN, "architecture": "electra", "embedding_width": 12},
        {"schedule": "split", "courses": ALL_SEVEN, "sharing": "disentangled"},
        {"schedule": "mixed", "courses": ALL_SEVEN, "sharing": "none"},
        {"schedule": "split", "correction_share": 0.5, "compile": True},
        {"schedule": "mixed", "correction_share": 0.5, "courses": ALL_SEVEN, "compile": True},
    ],
    ids=str,
)
def test_the_fast_path_has_the_plain_references_losses_and_gradients(corpus, changes):
    stepper = stepper_of(small(corpus, dropout=0, loss_weights="slm=2,re-std=7", **changes))
    stage, engine = stepper.stage, stepper.engine
    rows = 24 if "schedule" in changes else 6  # enough for every cell of each course's notebook
    whole = stage.batch(range(rows), 0)
    assert whole.views["rtd"].corruption.text.documents.max() > 1
    roughen(stage.model, whole)

    reference = Reference(stage.model)
    expected = reference.losses(whole, range(1, rows, 2) if "correction_share" in changes else None)
    losses = LOSSES + ["clm", "rep"] * ("courses" in changes)
    weights = {name: 50 if "td" in name else 1 for name in losses} | {"slm": 2, "re-std": 7}
    sum(weights[name] * expected[name] for name in losses).backward()

    with compiling_with("eager"):
        found = engine.accumulate([stage.batch(range(3), 0), stage.batch(range(3, rows), 0)], measure=True).metrics()
    for name in losses:
        assert expected[name] > 0
        assert found[f"loss/{name}"] == pytest.approx(expected[name].item(), rel=1e-4)
    for name, gradient in engine.gradients().items():
        torch.testing.assert_close(gradient, reference.weights[name].grad, rtol=1e-3, atol=2e-4, msg=name)


def test_with_dropout_every_misjudged_token_is_read_again(corpus):
    """Without dropout, a row in which nothing was put right keeps its first logits. Both ways must agree."""
    stages = [stage_of(small(corpus, dropout=rate)) for rate in (0, 1e-9)]
    losses, rows_read = [], []
    for stage in stages:
        batch = stage.batch(range(8), 0)
        roughen(stage.model, batch)
        stage.model.train().discriminator.embeddings.register_forward_hook(lambda *call: rows_read.append(len(call[2])))
        flagged = {name: torch.arange(24).expand(8, -1) == torch.arange(8)[:, None] for name in ("rtd", "std")}
        losses.append(stage.forward(replace(batch, replay=Decisions(flagged=flagged)), measure=False).losses)
    torch.testing.assert_close(*losses)
    assert rows_read[len(rows_read) // 2 - 1] < rows_read[-1] == 16


@pytest.mark.parametrize("sharing", ["tied", "disentangled"])
def test_which_parameters_each_loss_trains(corpus, sharing):
    stage = stage_of(small(corpus, architecture="electra", sharing=sharing))
    batch = stage.batch(range(8), 0)
    roughen(stage.model, batch)
    losses, parameters = stage.forward(batch, measure=False).losses, dict(stage.model.named_parameters())

    def part(name):
        if name.endswith(("word_embeddings.weight", "word_embeddings.delta.weight")):
            return "delta" if "delta" in name else "words"
        if ".embeddings." in name:
            return None
        return name.split(".")[1] if name.startswith("heads") else name.split(".")[0]

    for loss in LOSSES:
        gradients = torch.autograd.grad(losses[loss], list(parameters.values()), retain_graph=True, allow_unused=True)
        trained = {
            part(name) for name, found in zip(parameters, gradients, strict=True) if found is not None and found.any()
        }
        if loss.endswith("lm"):
            assert trained - {None} == {"generator", "words"}, loss
        else:
            table = "words" if sharing == "tied" else "delta"
            assert trained - {None} == {"discriminator", table, f"{loss.removeprefix('re-')}_head"}, loss


def test_an_empty_notebook_gives_zero_losses_after_the_same_calls(corpus):
    stage = stage_of(small(corpus))
    batch, calls = stage.batch(range(4), 0), []
    for name, module in stage.model.named_modules():
        module.register_forward_hook(lambda *_, name=name: calls.append(name))
    stage.forward(batch, measure=False)
    usual_calls = calls.copy()

    originals = {name: batch.views[name].corruption.original for name in ("rtd", "std")}
    quiet = Decisions(originals, {name: torch.zeros_like(ids, dtype=torch.bool) for name, ids in originals.items()})
    calls.clear()
    losses = stage.forward(replace(batch, replay=quiet), measure=False).losses
    assert [losses[name].item() for name in LOSSES if name.startswith("re-")] == [0, 0, 0, 0]
    assert calls == usual_calls


@pytest.mark.parametrize("schedule", ["full", "mixed"])
def test_until_self_correction_starts_a_step_is_that_of_three_courses(corpus, schedule):
    def step(progress, **changes):
        stepper = stepper_of(small(corpus, schedule=schedule, **changes))
        tally = stepper.engine.accumulate([stepper.stage.batch(range(8), progress)], measure=True)
        return tally.metrics()["loss"], stepper.engine.gradients()

    torch.testing.assert_close(step(0.49, correction_start=0.5), step(0, courses="rtd,std,itd"))
    torch.testing.assert_close(step(0.5, correction_start=0.5), step(0))
    loss, gradients = step(0, correction_start=0.5, skip_losses="mlm,slm,rtd,std,itd")
    assert loss == sum(gradient.abs().sum() for gradient in gradients.values()) == 0


def test_with_static_shapes_every_pass_bounds_its_documents(corpus, monkeypatch):
    """FlashAttention needs that bound, and a GPU falls back on a slower kernel without it."""
    stage, bounds = stage_of(small(corpus, compile=True, correction_share=0.5)), []

    def watched(body, ids, documents, wanted, execution, max_spans):
        bounds.append(max_spans >= count_spans(documents))
        return encode_packed(body, ids, documents, wanted)

    monkeypatch.setattr("multicourse.pretrain.model.networks.encode_packed", watched)
    stage.model.eval()
    stage.forward(stage.batch(range(8), 0), measure=False)
    assert bounds == [True] * 5


def test_corruption_follows_the_seed_the_example_the_epoch_and_the_course(corpus):
    def by_example(stage, epoch, course="rtd"):
        rows = len(stage.train_rows[0])
        group = stage.batch(range(epoch * rows, (epoch + 1) * rows), 0).groups[course]
        clean = map(tuple, group.original.tolist())
        return dict(zip(clean, zip(group.chosen.tolist(), group.uniforms.tolist(), strict=True), strict=True))

    stage = stage_of(small(corpus))
    usual = by_example(stage, 0)
    assert by_example(stage_of(small(corpus, courses="rtd", batch_size=2)), 0) == usual
    for other in (by_example(stage, 1), by_example(stage, 0, "std"), by_example(stage_of(small(corpus, seed=1)), 0)):
        assert other.keys() == usual.keys()
        assert sum(other[text][0] == usual[text][0] for text in usual) < 0.05 * len(usual)
        assert not any(other[text][1] == usual[text][1] for text in usual)


@pytest.mark.parametrize(
    ("preset", "encoder", "generator"), [("electra-small", 14e6, 64), ("electra-base", 110e6, 256)]
)
def test_the_electra_presets_have_the_papers_sizes(preset, encoder, generator):
    settings = PretrainSettings.load(preset)
    tokenizer = MagicMock(pad_token_id=0, cls_token_id=101, sep_token_id=102)
    tokenizer.__len__.return_value = settings.vocab_size
    with torch.device("meta"):
        model = AutoModel.from_config(new_config(settings, tokenizer, settings.layers, settings.width))
    assert model.num_parameters() == pytest.approx(encoder, rel=0.04)
    small_one = new_config(settings, tokenizer, settings.generator_layers, settings.generator_width)
    assert (small_one.intermediate_size, small_one.num_attention_heads) == (4 * generator, generator // 64)
    assert (settings.courses, round(settings.warmup * settings.steps)) == (["rtd"], 10_000)
