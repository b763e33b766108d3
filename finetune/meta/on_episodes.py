"""Meta-learning in which each task is an N-way K-shot episode, and its two baselines (Raghu et al. 2020)."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import functional

from multicourse.config.training import TrainingSettings
from multicourse.console import say
from multicourse.errors import InputError
from multicourse.finetune.kinds.sentences import Classification
from multicourse.finetune.loader import LOSS
from multicourse.finetune.meta import episodes as episodic
from multicourse.finetune.meta.classes import Classes, split_classes
from multicourse.finetune.meta.episodes import Episodes
from multicourse.finetune.meta.learner import adapting
from multicourse.finetune.meta.outer import Outer, Trial, inner_rate, inner_steps, rates_of
from multicourse.finetune.meta.run import MetaRun
from multicourse.finetune.meta.settings import BASELINES, MetaSettings
from multicourse.finetune.model.heads import Adaptation, SavedHeads, new_network
from multicourse.finetune.model.networks import head_parameters
from multicourse.finetune.multitask.shared_encoder import SharedEncoder, as_head, head_of
from multicourse.finetune.summaries import Summary
from multicourse.train.cluster import Cluster
from multicourse.train.layout import Layout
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
            task = number % _baseline_tasks(len(self.train.members), settings.ways)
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
        return (
            rows[shots:] @ episodic.nil_weights(rows[:shots], targets[:shots], self.settings.ways).T
        ).float(), targets[shots:]


class EpisodesMetaRun(MetaRun):
    def __init__(self, settings: MetaSettings) -> None:
        if folders := [place for place in settings.data if Path(place).expanduser().is_dir()]:
            raise InputError(f"--data {folders[0]} is a folder. Name its --tasks, or a file to draw episodes from.")
        self.classes = Classes.read(settings.data, settings)
        labels = self.classes.large_enough(settings.shots)
        self.split = split_classes(labels, settings.ways, settings.dev_classes, settings.test_classes)
        say("Classes: " + ", ".join(f"{len(labels):,} for {part}" for part, labels in self.split.items()) + ".")
        super().__init__(settings)
        self.fingerprint = self.classes.fingerprint

    def heads(self) -> list[Any]:
        settings, origin = self.settings, self.origin
        classes = len(self.split["train"])
        sizes = {"multiclass": classes, "multitask": _baseline_tasks(classes, settings.ways) * settings.ways}
        outputs = list(map(str, range(sizes.get(settings.algorithm, settings.ways))))
        return [as_head(new_network(origin.location, "mean", Classification.head, outputs, origin.tokenizer)[0])]

    def prepared(self) -> tuple[OnEpisodes, TrainingSettings, Layout]:
        settings, kind = self.settings, episodic.episode_kind(self.classes, self.origin, self.settings.seq_len)
        members, trained = episodic.encoded(self.classes, self._seen, kind), len(self.split["train"])
        train = Episodes(members[:trained], settings, settings.seed, "train")
        dev = Episodes(members[trained:], settings, 0, "dev")  # the same for every seed
        in_a_step = settings.tasks_per_step * settings.ways * (settings.shots + settings.queries)
        outer, training, layout = self.outer(sum(map(len, train.members)) / in_a_step)
        return OnEpisodes(outer, kind, train, dev), training, layout

    def facts(self) -> Summary:
        shape = self.settings.model_dump(include={"algorithm", "ways", "shots", "episodes"})
        return shape | {"classes": self.split, "data": self.classes.findings}

    def saved_heads(self, model: SharedEncoder) -> tuple[SavedHeads, str]:
        settings, adapts = self.settings, self.settings.algorithm not in BASELINES
        names = adapting(model, settings.freeze, head_only=settings.algorithm == "anil")
        rates = dict(zip(names, rates_of(model, settings, names).T, strict=True)) if settings.learned_rates else {}
        adaptation = Adaptation(
            settings.algorithm,
            inner_steps(settings),
            inner_rate(settings),
            settings.freeze,
            head_parameters(model.heads[0]) if adapts else {},
            rates,
        )
        what = f"by `{settings.algorithm}` on {settings.ways}-way {settings.shots}-shot episodes"
        return SavedHeads({}, adaptation, self._seen), f"{what} of {len(self.split['train']):,} classes"

    def results(self, saved: Path, evaluation: Metrics, precision: str, cluster: Cluster) -> Summary:
        return {name: evaluation[name] for name in ("accuracy", "ci95")}

    @property
    def _seen(self) -> list[str]:
        return [*self.split["train"], *self.split["dev"]]


def _baseline_tasks(classes: int, ways: int) -> int:
    return -(-TASKS_OF_A_CLASS * classes // ways)
