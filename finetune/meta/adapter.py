"""Fitting a classifier to a few examples: by NIL, by adapting its head, or by adapting all of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

from multicourse.errors import MulticourseError
from multicourse.finetune.kinds.classification import Classification
from multicourse.finetune.kinds.features import Feature
from multicourse.finetune.loader import Unit
from multicourse.finetune.meta.episodes import embedded, nil_weights, targets_of
from multicourse.finetune.meta.inner import InnerLoop, Weights
from multicourse.finetune.meta.learner import Learner, Problem, adapting
from multicourse.finetune.meta.outer import RATE_FOR_EPISODES, USUAL_WAYS
from multicourse.finetune.meta.settings import BASELINES, FewshotSettings
from multicourse.finetune.model.export import SourceModel
from multicourse.finetune.model.heads import Adaptation, SavedHeads, new_network
from multicourse.finetune.model.networks import head_parameters, speed_up
from multicourse.finetune.multitask.shared_encoder import SharedEncoder, as_head
from multicourse.train.hardware import autocast

HEAD = WEIGHT, BIAS = "heads.0.classifier.weight", "heads.0.classifier.bias"
UNTRAINED_STEPS = {"anil": 100, "maml": 20}  # an encoder that was not trained to adapt needs more than five


@dataclass
class _Balanced(Classification):
    """Each class counts the same, as in an episode. A few steps would otherwise learn only which is the largest."""

    weights: Tensor | None = None

    def loss(self, logits: Tensor, features: Sequence[Feature]) -> Tensor:
        return functional.cross_entropy(logits, targets_of(features, logits.device), self.weights, reduction="sum")


class Adapter:
    """It adapts as the model was meta-trained to, unless the settings say otherwise."""

    def __init__(
        self,
        settings: FewshotSettings,
        origin: SourceModel,
        kind: Classification,
        sizes: Sequence[int],
        precision: str,
        device: torch.device,
    ) -> None:
        """`sizes` are the numbers of examples that the classes will have."""
        self.method, self.ways, self.device = settings.method, len(sizes), device
        self.kind = _Balanced(kind.encoder, kind.usage, weights=(fmean(sizes) / torch.tensor(sizes)).to(device))
        torch.manual_seed(settings.seed)  # for a pooler that the files lack
        network, _ = new_network(origin.location, "mean", kind.head, list(map(str, range(self.ways))), origin.tokenizer)
        self.model = SharedEncoder(network.base_model, [as_head(network)])
        speed_up(self.model)

        learned = SavedHeads.read(origin.location).adaptation
        learned = learned if learned and learned.algorithm not in BASELINES else None
        head = head_parameters(network)
        if learned and all(learned.head[name].shape == weight.shape for name, weight in head.items()):
            network.load_state_dict(learned.head)
        self.model.to(device).eval()

        freeze = settings.freeze or (learned.freeze if learned else [])
        self.learner = Learner(self.model, adapting(self.model, freeze, head_only=self.method != "maml"), precision)
        self.steps = settings.inner_steps or (learned.steps if learned else UNTRAINED_STEPS.get(self.method, 0))
        names = self.learner.names
        rates = torch.full((self.steps, len(names)), settings.inner_lr) if settings.inner_lr else None
        self.rates = (_usual_rates(learned, names, self.steps, self.ways) if rates is None else rates).to(device)

    def embedded(self, features: Sequence[Feature]) -> Tensor:
        with autocast(self.learner.precision, self.device):
            return finite(embedded(self.model.base_model, self.kind.encoder, features), "Try --precision fp32.")

    def fitted_head(self, rows: Tensor, targets: Tensor) -> Weights:
        """For the methods that leave the encoder alone, from what it made of the examples."""
        if self.method == "nil":
            return {WEIGHT: nil_weights(rows, targets, self.ways), BIAS: rows.new_zeros(self.ways)}

        def loss(weights: Weights) -> Tensor:
            return functional.cross_entropy(head_logits(weights, rows), targets, self.kind.weights)

        start: Weights = {name: self.model.get_parameter(name) for name in HEAD}
        return InnerLoop(HEAD, self.rates, [[loss]] * self.steps).adapted(start)

    def fitted(self, support: list[Unit], query: list[Unit] | None = None) -> tuple[Problem, Weights]:
        """With a `query`, the weights are only for that."""
        problem = Problem(self.learner, 0, self.kind, None if query is None else [*support, *query])
        return problem, problem.inner_loop([support] * self.steps, self.rates).adapted(problem.start)


def head_logits(weights: Weights, rows: Tensor) -> Tensor:
    return functional.linear(rows, weights[WEIGHT], weights[BIAS])


def finite(values: Tensor, remedy: str = "Lower --inner-lr.") -> Tensor:
    if not values.isfinite().all():
        raise MulticourseError(f"The model's outputs are not finite. {remedy}")
    return values


def _usual_rates(learned: Adaptation | None, names: Sequence[str], steps: int, ways: int) -> Tensor:
    """[steps, names]: as in training, but fitted to the number of classes. Further steps take the last rate."""
    factor = ways / (len(learned.head["classifier.bias"]) if learned else USUAL_WAYS)
    usual, columns = torch.tensor([learned.rate if learned else RATE_FOR_EPISODES]), []
    for name in names:
        rates = learned.rates.get(name, usual) if learned else usual
        by_step = rates[torch.arange(steps).clamp(max=len(rates) - 1)]
        columns.append(by_step * (factor if name in HEAD else min(factor, 1)))
    return torch.stack(columns, 1)
