"""One task's part in an outer step, as a loss that the engine can treat as any other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from multicourse.finetune.kinds.base import Kind
from multicourse.finetune.loader import LOSS, Unit
from multicourse.finetune.meta import gradients
from multicourse.finetune.meta.functional_model import RATES, FunctionalModel, Problem, adapted_parameters
from multicourse.finetune.meta.gradients import InnerLoop, Weights
from multicourse.finetune.meta.settings import BASELINES, SECOND_ORDER, MetaSettings
from multicourse.finetune.model.networks import speed_up, widened
from multicourse.finetune.multitask.shared_encoder import SharedEncoder
from multicourse.train.optimizer import LrPolicy

USUAL_STEPS, RATE_FOR_DATA_SETS = 5, 1e-3
# A head's loss is more curved with fewer classes, so the rate that is stable for five is not for two.
RATE_FOR_EPISODES, USUAL_WAYS = 0.01, 5
FADING_SHARE = 0.5  # of the run, over which the multi-step loss comes to rest on the last step
LR_OF_INNER_RATES = 0.01  # for the inner rates' logarithms, which would hardly move at the encoder's learning rate


@dataclass(frozen=True)
class MetaBatch:
    """One task of an outer step or an evaluation."""

    head: int
    support: Sequence[Sequence[Unit]]  # a batch for each inner step
    query: Sequence[Unit]
    progress: float = 0.0
    columns: slice = field(default_factory=lambda: slice(None))
    held_out: list[int] | None = None  # in an evaluation, the numbers of the rows or episodes
    count: int = 1
    task: int = 0  # among data sets

    @property
    def units(self) -> list[Unit]:
        batches = {id(batch): batch for batch in (*self.support, self.query)}
        return [unit for batch in batches.values() for unit in batch]

    @property
    def counts(self) -> Mapping[str, int]:
        return {LOSS: self.count}

    @property
    def tokens(self) -> int:
        return sum(len(feature.ids) for unit in self.units for feature in unit)


def inner_steps(settings: MetaSettings) -> int:
    return settings.inner_steps or USUAL_STEPS


def inner_rate(settings: MetaSettings) -> float:
    for_episodes = RATE_FOR_EPISODES * min(settings.ways / USUAL_WAYS, 1)
    return settings.inner_lr or (RATE_FOR_DATA_SETS if settings.tasks else for_episodes)


def adapted_names(model: SharedEncoder, settings: MetaSettings) -> list[str]:
    return adapted_parameters(model, settings.freeze, head_only=settings.algorithm == "anil")


def with_rates(model: SharedEncoder, settings: MetaSettings) -> SharedEncoder:
    """Adds the learned rates, as logarithms of multiples of --inner-lr. A 1-D tensor gets no weight decay."""
    if settings.learned_rates:
        size = inner_steps(settings) * len(adapted_names(model, settings))
        model.register_parameter(RATES, nn.Parameter(torch.zeros(size)))
    return model


def rates_of(model: SharedEncoder, settings: MetaSettings, names: Sequence[str]) -> Tensor:
    """[steps, names]"""
    shape, like = (inner_steps(settings), len(names)), widened(next(model.heads.parameters()))
    multiples = widened(getattr(model, RATES)).exp() if settings.learned_rates else like.new_ones(shape)
    return inner_rate(settings) * multiples.view(shape)


class Outer:
    def __init__(self, model: SharedEncoder, settings: MetaSettings, precision: str) -> None:
        self.model, self.settings = model, settings
        self.functional_model = FunctionalModel(
            model, adapted_names(model, settings), precision, settings.micro_batch_size
        )
        speed_up(model, twice_differentiable=settings.algorithm in SECOND_ORDER and self.functional_model.adapts_body)

    def loss(self, batch: MetaBatch, kind: Kind) -> Tensor:
        """The task's outer loss, with the algorithm's gradient.

        Every parameter gets one, in the same order whatever the task, which lets ranks take different tasks under ZeRO.
        """
        settings, problem = self.settings, Problem(self.functional_model, batch.head, kind, batch.units, batch.columns)
        tensors = dict(problem.weights)
        with _outside_autocast(problem):
            if settings.algorithm in BASELINES:
                outer = gradients.without_adapting(problem.start, problem.micro_batches(batch.units))
            else:
                seed = int(torch.randint(2**62, ())) if settings.learned_rates else None
                loop = problem.inner_loop(batch.support, self._rates(), seed)
                outer = self._gradient(loop, problem, batch)
                tensors |= {RATES: loop.rates} if settings.learned_rates else {}
        known = {**outer.by_weight, RATES: outer.by_rate}
        return gradients.with_gradient(outer.loss, list(tensors.values()), list(map(known.get, tensors)))

    def adapt(self, batch: MetaBatch, kind: Kind) -> tuple[Problem, Weights]:
        problem = Problem(self.functional_model, batch.head, kind, batch.units)
        with _outside_autocast(problem):
            return problem, problem.inner_loop(batch.support, self._rates()).adapt(problem.start)

    def lr_policy(self, parameter: str) -> LrPolicy | None:
        return self.at_lr(LR_OF_INNER_RATES) if parameter == RATES else None

    def at_lr(self, peak: float) -> LrPolicy:
        assert self.settings.lr
        return LrPolicy(scale=peak / self.settings.lr)

    def _rates(self) -> Tensor:
        return rates_of(self.model, self.settings, self.functional_model.names)

    def _gradient(self, loop: InnerLoop, problem: Problem, batch: MetaBatch) -> gradients.OuterGradient:
        settings = self.settings
        if settings.algorithm == "reptile":
            return gradients.reptile(loop, problem.start)
        faded = batch.progress / FADING_SHARE if settings.multi_step_loss else None
        is_second_order = settings.algorithm in SECOND_ORDER and batch.progress >= settings.first_order_share
        order = gradients.second_order if is_second_order else gradients.first_order
        query = problem.micro_batches(batch.query, is_reused=settings.multi_step_loss)
        return order(loop, problem.start, query, gradients.step_shares(len(batch.support), faded))


def _outside_autocast(problem: Problem) -> torch.autocast:
    """The engine's autocast covers a whole forward pass, and this one has backward passes in it."""
    return torch.autocast(problem.device.type, enabled=False)
