"""A linear regression as a stage, whose gradient can be written down, and a recorder that keeps all in memory."""

from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import nn

from multicourse.config.training import TrainingSettings
from multicourse.train.engine import load_weights
from multicourse.train.layout import Layout
from multicourse.train.loop import Loop
from multicourse.train.stage import Stage, StepOutput
from multicourse.train.stepper import Stepper

ROWS, WIDTH = 512, 5
INPUTS = torch.rand(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS @ torch.arange(1.0, WIDTH + 1)


@dataclass(frozen=True)
class Rows:
    inputs: torch.Tensor
    targets: torch.Tensor

    @property
    def counts(self):
        return {"squares": len(self.inputs)}

    @property
    def tokens(self):
        return len(self.inputs)


class Regression(Stage):
    def __init__(self):
        torch.manual_seed(0)
        # In half precision, neither a weight nor a bias takes a multiple of 16 bytes.
        self.model, self.loss_weights = nn.Sequential(nn.Linear(WIDTH, 3), nn.Linear(3, 1)), {"squares": 1.0}

    def batch(self, positions, progress):
        rows = torch.tensor(positions) % ROWS
        return Rows(INPUTS[rows], TARGETS[rows])

    def held_out_batches(self, size, rank, ranks):
        yield Rows(INPUTS[rank::ranks], TARGETS[rank::ranks])

    def forward(self, batch, measure):
        outputs = self.model(batch.inputs.to(self.model[0].weight.dtype)).float().squeeze(1)
        return StepOutput({"squares": (outputs - batch.targets).square().sum()})

    def metrics(self, tallies):
        return {}


def plain_gradients(rows):
    """Of the mean loss of the first rows, by autograd alone."""
    model = Regression().model
    nn.functional.mse_loss(model(INPUTS[:rows]).squeeze(1), TARGETS[:rows]).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


class Memory:
    path = Path("nowhere")

    def __init__(self):
        self.lines, self.saved = {}, {}

    def logging(self, position):
        return nullcontext()

    def log(self, step, figures):
        self.lines[step] = figures

    def save(self, position, snapshot):
        self.saved[position.step] = replace(snapshot, notes=snapshot.notes | {"position": asdict(position)})


def toy_stepper(cluster, stage=None, **changes):
    settings = TrainingSettings(**{"steps": 8, "lr": 0.05, "log_every": 1, "precision": "fp32"} | changes)
    return Stepper(stage or Regression(), settings, cluster, Layout.plan(settings))


def toy_loop(cluster, stage=None, resumed=None, **changes):
    stage = stage or Regression()
    if resumed:
        load_weights(stage.model, resumed.weights)
    return Loop(toy_stepper(cluster, stage, **changes), Memory(), resumed)
