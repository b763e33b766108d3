"""The outer gradients, against closed forms and finite differences."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from multicourse import InputError, MetaSettings
from multicourse.config.training import TrainingSettings
from multicourse.finetune.meta import gradients
from multicourse.finetune.meta.gradients import InnerLoop
from multicourse.finetune.meta.job import TasksJob
from multicourse.models.kernels import use_fast_kernels
from multicourse.train.optimizer import scheduled_lr
from tests.finetune.toys import write_encoder, write_tasks

BART = {
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "init_std": 0.1,
}
RATE, STEPS = 0.1, 3
CURVATURE = torch.tensor([[2.0, 0.5], [0.5, 1.0]], dtype=torch.float64)
START, SUPPORT, QUERY = torch.tensor([[1.0, -2.0], [0.5, 0.5], [-1.0, 3.0]], dtype=torch.float64)
SHRINK = torch.eye(2) - RATE * CURVATURE  # what a step does to the distance from the support's optimum
ADAPTED = [SUPPORT + SHRINK.matrix_power(step) @ (START - SUPPORT) for step in range(STEPS + 1)]


def bowl(optimum):
    return [lambda weights: (weights["w"] - optimum) @ CURVATURE @ (weights["w"] - optimum) / 2]


def quadratic_loop(**options):
    return InnerLoop(["w"], torch.full((STEPS, 1), RATE, dtype=torch.float64, **options), [bowl(SUPPORT)] * STEPS)


def test_reptile_moves_towards_the_adapted_weights():
    found = gradients.reptile(quadratic_loop(), {"w": START})
    torch.testing.assert_close(START - RATE * found.by_weight["w"], ADAPTED[-1])


@pytest.mark.parametrize("shares", [[0, 0, 1], [0.2, 0.3, 0.5]])
def test_both_orders_on_a_quadratic_bowl(shares):
    slopes = [share * CURVATURE @ (weights - QUERY) for share, weights in zip(shares, ADAPTED[1:], strict=True)]
    first, second = (
        order(quadratic_loop(requires_grad=True), {"w": START}, bowl(QUERY), shares)
        for order in (gradients.first_order, gradients.second_order)
    )
    torch.testing.assert_close(first.by_weight["w"], sum(slopes))
    through = sum(SHRINK.matrix_power(step) @ slope for step, slope in enumerate(slopes, 1))
    torch.testing.assert_close(second.by_weight["w"], through)
    by_rate = [-(CURVATURE @ (ADAPTED[step] - SUPPORT)) @ sum(slopes[step:]) for step in range(STEPS)]
    torch.testing.assert_close(first.by_rate[:, 0], torch.stack(by_rate))
    torch.testing.assert_close(first.loss, second.loss)


def test_the_schedules_are_antonious():
    for epoch in (0, 3, 9, 10, 40):
        early = max(1 / 5 - epoch / (5 * 10), 0.03 / 5)
        assert gradients.step_shares(5, (epoch + 0.5) / 10) == pytest.approx([early] * 4 + [1 - 4 * early])
    settings = TrainingSettings(lr=2, warmup=0.1)
    assert [scheduled_lr(settings, at, "cosine") for at in (0.05, 0.1, 0.4, 1)] == pytest.approx([1, 2, 1.5, 0])


def stage_for(folder, architecture="bert", kind="classification", **changes):
    model = write_encoder(
        folder / "model", architecture, **BART if architecture == "bart" else {"num_hidden_layers": 2}
    )
    options = {"model": model, "tasks": write_tasks(folder, 40, **{kind: None}), "precision": "fp32", "dropout": 0}
    options |= {"algorithm": "maml", "inner_steps": 2, "inner_lr": 0.2, "batch_size": 4}
    stage = TasksJob(MetaSettings(**options | changes)).training(resumed=False).stage
    stage.model.double().train(changes.get("dropout", 0) > 0)
    return stage


def outer_gradient(stage, progress=0.1):
    torch.manual_seed(0)
    loss = stage.forward(stage.batch(range(1), progress), False).losses["task"]
    return dict(
        zip(dict(stage.model.named_parameters()), torch.autograd.grad(loss, stage.model.parameters()), strict=True)
    )


def slopes_of(stage):
    """Along a random direction in all weights: by the gradient, and by finite differences of the loss."""
    gradient, trial, losses = outer_gradient(stage), stage.batch(range(1), 0.1), []
    direction = {name: torch.randn_like(own) for name, own in gradient.items()}
    for size in (1e-6, -2e-6):
        for name, parameter in stage.model.named_parameters():
            parameter.data += size * direction[name]
        losses.append(stage.forward(trial, False).losses["task"].item())
    return sum((gradient[name] * direction[name]).sum().item() for name in gradient), (losses[0] - losses[1]) / 2e-6


@pytest.mark.parametrize(
    "case",
    [
        {"architecture": "bart"},  # one embedding table under three names
        {"architecture": "albert"},  # one layer, run twice
        {"architecture": "roberta", "kind": "qa", "micro_batch_size": 3},
        {"multi_step_loss": True, "learned_rates": True, "freeze": "1", "kind": "ranking"},
        {"algorithm": "anil", "multi_step_loss": True, "learned_rates": True, "batch_size": 20},
    ],
    ids=str,
)
def test_second_order_gradients_match_finite_differences(tmp_path, case):
    found, expected = slopes_of(stage_for(tmp_path, **case))
    assert found == pytest.approx(expected, rel=1e-6)
    found, expected = slopes_of(stage_for(tmp_path, **case, first_order_share=0.5))
    assert found != pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("changes", [{"algorithm": "fomaml"}, {"algorithm": "reptile"}, {"algorithm": "anil"}], ids=str)
def test_first_order_gradients_equal_those_of_plain_sgd_on_the_model(tmp_path, changes):
    is_anil = changes["algorithm"] == "anil"
    stage = stage_for(tmp_path, **changes, **{"first_order_share": 1} if is_anil else {"freeze": "1"})
    found, trial, model, kind = outer_gradient(stage), stage.batch(range(1), 0), stage.model, stage.loaders[0].kind
    before = {name: own.detach().clone() for name, own in model.named_parameters()}

    def backward(units):
        model.zero_grad()
        features = [feature for (feature,) in units]
        (kind.loss(model(0, **kind.featurizer.padded(features)).logits, features) / len(features)).backward()

    adapted_parameters = [
        own
        for name, own in model.named_parameters()
        if (name.startswith("heads") if is_anil else ".layer.0." not in name)
    ]
    for units in trial.support:
        backward(units)
        torch.optim.SGD(adapted_parameters, lr=0.2).step()
    if changes["algorithm"] == "reptile":
        expected = {name: (before[name] - own) / 0.2 for name, own in model.named_parameters()}
    else:
        backward(trial.query)
        expected = {name: own.grad for name, own in model.named_parameters()}
    torch.testing.assert_close(found, expected)


def test_first_order_rates_are_learned_with_the_dropout_that_the_steps_had(tmp_path):
    """With one step, the rates' gradient is the same in both orders."""
    options = {"learned_rates": True, "inner_steps": 1, "dropout": 0.3, "first_order_share": 0.5}
    stage = stage_for(tmp_path, **options)
    first, second = (outer_gradient(stage, progress)["inner_rates"] for progress in (0, 1))
    torch.testing.assert_close(first, second)
    assert first.abs().max() > 1e-3


def test_second_order_is_refused_where_it_would_silently_be_first(tmp_path):
    stage = stage_for(tmp_path)
    use_fast_kernels(stage.model)
    with pytest.raises(InputError, match="without second-order gradients"):
        outer_gradient(stage)


class PeakBytes(TorchDispatchMode):
    now = peak = 0

    def __init__(self):
        super().__init__()
        self.alive = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for storage in (own.untyped_storage() for own in tree_leaves(result) if isinstance(own, torch.Tensor)):
            if storage not in self.alive:
                self.alive.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


@pytest.mark.parametrize(
    ("changes", "grows"),
    [
        ({"algorithm": "fomaml", "multi_step_loss": True, "learned_rates": True}, False),
        ({"algorithm": "reptile"}, False),
        ({"algorithm": "maml"}, True),
    ],
    ids=str,
)
def test_first_order_memory_does_not_grow_with_steps_or_tasks(tmp_path, changes, grows):
    def peak(steps, tasks):
        stage = stage_for(tmp_path, **changes, inner_steps=steps)
        trial = stage.batch(range(1), 0)
        trial = replace(trial, support=trial.support[:1] * steps, query=trial.support[0])
        with PeakBytes() as counter:
            for _ in range(tasks):
                stage.forward(trial, False).losses["task"].backward()
        return counter.peak

    assert (peak(9, 4) > 1.1 * peak(3, 2)) == grows
