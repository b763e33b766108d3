"""Meta-learning in which each task is an N-way K-shot episode, and its two baselines (Raghu et al. 2020)."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional

from multicourse.finetune.kinds.classification import Classification
from multicourse.finetune.loader import LOSS
from multicourse.finetune.meta import episodes as episodic
from multicourse.finetune.meta.episodes import Episodes
from multicourse.finetune.meta.outer import Outer, Trial, inner_steps
from multicourse.finetune.meta.settings import BASELINES
from multicourse.finetune.multitask.shared_encoder import head_of
from multicourse.train.optimizer import LrPolicy
from multicourse.train.stage import Metrics, Stage, StepOutput

TASKS_OF_A_CLASS = 2  # on average, among the multitask baseline's fixed sets of classes
BASELINE_HEAD_RATE = 0.003  # a baseline's head has no inner loop to catch up in, and starts at zero


class OnEpisodes(Stage[Trial]):
    def __init__(self, outer: Outer, kind: Classification, train: Episodes, dev: Episodes) -> None:
        self.model, self.outer, self.settings, self.kind = outer.model, outer, outer.settings, kind
        self.loss_weights, self.headline, self.decay = {LOSS: 1.0}, "accuracy", outer.settings.decay
        self.train, self.dev = train, dev

    def batch(self, positions: range, progress: float) -> Trial:
        settings, number = self.settings, positions.start
        if settings.algorithm == "multiclass":
            support, query = self.train.at(number)
            return Trial(0, [], self.train.units([*support, *query], by_class=True))
        if settings.algorithm == "multitask":
            task = number % baseline_tasks(len(self.train.members), settings.ways)
            support, query = self.train.at(number, classes_key=self.train.key(task))
            head = slice(task * settings.ways, (task + 1) * settings.ways)
            return Trial(0, [], self.train.units([*support, *query]), columns=head)
        shown, asked = map(self.train.units, self.train.at(number))
        return Trial(0, [shown] * inner_steps(settings), asked, progress)

    def held_out_batches(self, size: int, rank: int, ranks: int) -> Iterator[Trial]:
        total = self.settings.episodes
        for number in range(rank, max(total, ranks), ranks):  # a rank with none to score still reports its sums
            support, query = map(self.dev.units, self.dev.at(number))
            counts = int(number < total)
            yield Trial(0, [support] * inner_steps(self.settings), query, held_out=[number] * counts, count=counts)

    def forward(self, batch: Trial, measure: bool) -> StepOutput:
        if batch.held_out is None:
            return StepOutput({LOSS: self.outer.loss(batch, self.kind)})
        logits, targets = self._compared(batch) if self.settings.algorithm in BASELINES else self._adapted(batch)
        outputs = dict.fromkeys(batch.held_out, episodic.accuracy_of(logits, targets))
        return StepOutput({LOSS: functional.cross_entropy(logits, targets) * batch.count}, outputs=outputs)

    def metrics(self, tallies: Mapping[str, Tensor]) -> Metrics:
        return {}

    def score_outputs(self, outputs: Mapping[int, Any]) -> Metrics:
        return episodic.summed_up([outputs[number] for number in sorted(outputs)])

    def merit(self, evaluation: Metrics) -> list[float]:
        accuracy, loss = evaluation["accuracy"], evaluation["loss"]
        return [-1.0] if accuracy is None or loss is None else [accuracy, -loss]

    def lr_policy(self, parameter: str) -> LrPolicy:
        if self.settings.algorithm in BASELINES and head_of(parameter) is not None:
            return self.outer.at_rate(BASELINE_HEAD_RATE)
        return self.outer.lr_policy(parameter) or LrPolicy()

    def _adapted(self, trial: Trial) -> tuple[Tensor, Tensor]:
        problem, weights = self.outer.adapted(trial, self.kind)
        return episodic.answered(problem.pieces(trial.query), weights)

    def _compared(self, trial: Trial) -> tuple[Tensor, Tensor]:
        """By NIL."""
        features, shots = [feature for (feature,) in trial.units], len(trial.support[0])
        rows = episodic.embedded(self.model.base_model, self.kind.encoder, features)
        targets = episodic.targets_of(features, rows.device)
        weights = episodic.nil_weights(rows[:shots], targets[:shots], self.settings.ways)
        return (rows[shots:] @ weights.T).float(), targets[shots:]


def baseline_tasks(classes: int, ways: int) -> int:
    return -(-TASKS_OF_A_CLASS * classes // ways)
