import json
import re

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from multicourse import InputError, PretrainSettings, pretrain_encoder
from multicourse.cli import main
from multicourse.pretrain.corpus.store import Documents, Source
from multicourse.pretrain.corpus.vocabulary import numbered_tokenizer
from multicourse.pretrain.cost import ACCUSED, CAUGHT, activations_per_token, operations_per_token
from multicourse.pretrain.stage import Pretraining
from multicourse.pretrain.start import StartModels, first_networks

ROWS, LENGTH = 4, 128
SHAPES = [
    {"architecture": "modernbert"},
    {"architecture": "electra", "embedding_width": 16, "generator_width": 32, "generator_layers": 4},
    {"architecture": "mpnet", "courses": "rtd"},
]


@pytest.fixture(autouse=True)
def plain_kernels(monkeypatch):
    """PyTorch cannot count what our own CPU kernels do. They keep less, so the estimate is an upper bound for them."""
    monkeypatch.setattr("multicourse.models.fused.DTYPES", ())


def full_step(changes):
    """Rows without padding, and the verdicts that the counts assume."""
    settings = PretrainSettings(layers=4, seq_len=LENGTH, dropout=0.1, **{"recipe": "paper"} | changes)
    tokens = np.random.default_rng(0).integers(5, 2000, 10 * ROWS * LENGTH)
    text = Documents(tokens, np.array([tokens.size]))
    networks = first_networks(settings, StartModels(), numbered_tokenizer(2000), np.ones(2000))
    stage = Pretraining(networks.train(), [Source("random", None, text, text)], settings)
    batch = stage.batch(range(ROWS), 0)
    for name, view in batch.views.items():
        batch.replay.flagged[name] = torch.rand(ROWS, LENGTH) < torch.where(view.corruption.chosen, CAUGHT, ACCUSED)
    return settings, networks, lambda: sum(stage.forward(batch, measure=False).losses.values())


CHEAPER = [
    {"courses": "mlm"},
    {"courses": "rtd,std,itd,clm,rep", "schedule": "split"},
    {"schedule": "mixed", "correction_share": 0.5},
]


@pytest.mark.parametrize("changes", SHAPES + CHEAPER, ids=str)
def test_operations_are_those_that_pytorch_counts(changes):
    settings, networks, loss = full_step(changes)
    with FlopCounterMode(display=False) as counter:
        loss().backward()
    counted = operations_per_token(networks.blueprint, settings) * ROWS * LENGTH
    assert counted == pytest.approx(counter.get_total_flops(), rel=0.02 if changes in SHAPES else 0.05)  # idle heads


@pytest.mark.parametrize("long_row", [LENGTH, LENGTH - 1])
@pytest.mark.parametrize("changes", SHAPES, ids=str)
def test_activations_are_a_little_more_than_autograd_keeps(changes, long_row, monkeypatch):
    for module in ("models.kernels", "pretrain.cost"):
        monkeypatch.setattr(f"multicourse.{module}.LONG_ROW", long_row)
    monkeypatch.setattr("multicourse.models.dropout._strips", {})  # another test may have left a long one
    settings, networks, loss = full_step(changes)
    loss()  # grows dropout's strip of noise to its full size
    weights, kept = {own.untyped_storage().data_ptr() for own in networks.parameters()}, {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss()
    found = sum(own.untyped_storage().nbytes() for address, own in kept.items() if address not in weights)
    assert 0.95 < 4 * activations_per_token(networks.blueprint, settings, on_gpu=False) * ROWS * LENGTH / found < 1.35


def estimate(preset="electra-base", **changes):
    return pretrain_encoder(PretrainSettings.load(preset, **{"dry_run": True, "gpu": "a100"} | changes))


def test_electra_base_has_about_its_published_cost():
    """Clark et al. (2020) count 6.4e19, with a backward pass as dear as a forward one, and lookups as products."""
    found, tokens = estimate(), 766_000 * 256 * 512
    lookups = 2 * 2 * (2 * 768 * 30522) * tokens  # in both networks, both ways
    assert 766_000 * found["operations_per_step"] * 2 / 3 + lookups == pytest.approx(6.4e19, rel=0.03)
    at_peak = 766_000 * found["operations_per_step"] / 312e12 / 3600
    assert found["estimated_hours"] == pytest.approx([at_peak / 0.28, at_peak / 0.14])


def test_more_gpus_share_the_time_and_zero_shares_the_memory():
    one, eight = estimate(), estimate(gpu_count=8)
    assert eight["estimated_hours"] == pytest.approx([hours / 8 for hours in one["estimated_hours"]])
    memory = eight["estimated_memory_bytes"]
    assert list(memory) == ["ddp", "zero1", "zero2", "zero3"]
    assert memory["ddp"] > memory["zero1"] > memory["zero2"]
    huge = estimate(gpu_count=8, layers=96, width=3072, heads=48)["estimated_memory_bytes"]
    assert memory["zero3"] > memory["zero2"]  # it keeps a model of this size gathered
    assert huge["zero3"] < huge["zero2"]
    assert estimate(gpu_count=8, recompute_activations=True)["estimated_memory_bytes"]["ddp"] < 0.8 * memory["ddp"]
    slow, fast = estimate(train_minutes=60)["estimated_steps"]
    assert fast == pytest.approx(766_000 / one["estimated_hours"][0], abs=1) == pytest.approx(2 * slow, abs=2)


def test_the_micro_batch_is_the_largest_that_leaves_the_card_a_margin(capfd):
    def planned(preset, gpu, **changes):
        memory = estimate(preset, gpu=gpu, **changes)["estimated_memory_bytes"]["ddp"]
        return int(re.search(r"x (\d+) sequences", capfd.readouterr().err)[1]), memory

    assert planned("electra-small", "h100")[0] == 128  # its whole batch
    (small, small_memory), (large, _) = planned("modern-base", "a10"), planned("modern-base", "h100")
    assert large >= 4 * small
    assert small_memory < 0.7 * 24 * 2**30 < planned("modern-base", "a10", micro_batch_size=2 * small)[1]


def test_an_estimate_prepares_nothing_and_takes_a_prepared_corpuss_vocabulary(corpus, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MULTICOURSE_CACHE", str(tmp_path / "cache"))
    command = ["pretrain", "--config", "mcl-base", "--dry-run", "--gpu", "A100 40GB", "--micro-batch-size", "256"]
    assert main([*command, "--json"]) == 0
    output, messages = capfd.readouterr()
    assert all(words in messages for words in ("Nothing was run", "too much", "None would fit", "Estimated time"))
    assert estimate("mcl-base", corpus=corpus)["operations_per_step"] < json.loads(output)["operations_per_step"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"gpu": "h900"}, "choose from h200, h100"),
        ({"dry_run": False}, "needs --dry-run"),
        ({"gpu": None, "gpu_count": 8}, "needs --gpu"),
    ],
)
def test_what_cannot_be_estimated_is_refused(changes, complaint):
    with pytest.raises(InputError, match=complaint):
        estimate(**changes)
