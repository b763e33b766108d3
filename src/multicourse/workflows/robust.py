"""`multicourse robust`: the FAME-BERT recipe, as calls of the other commands. Each call resumes or is passed over."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from multicourse.config.training import TrainingSettings
from multicourse.console import hushed, say
from multicourse.errors import InputError
from multicourse.finetune.augment.augmenter import Augmenter
from multicourse.finetune.augment.settings import EditSettings
from multicourse.finetune.data.settings import ReadingSettings
from multicourse.finetune.data.squad import exactly_placed, write_squad
from multicourse.finetune.folders import Work
from multicourse.finetune.job import finetune_model
from multicourse.finetune.meta.meta import train_meta
from multicourse.finetune.meta.on_tasks import TasksMetaRun
from multicourse.finetune.meta.settings import MetaSettings
from multicourse.finetune.model.export import SourceModel
from multicourse.finetune.model.settings import WindowSettings
from multicourse.finetune.model.task_model import SavedModel, inference_config
from multicourse.finetune.multitask.multitask import MultitaskRun, train_multitask
from multicourse.finetune.multitask.settings import MixSettings, MultitaskSettings
from multicourse.finetune.predict.predict import predict_file
from multicourse.finetune.predict.settings import PredictSettings, VoteSettings
from multicourse.finetune.predict.vote import vote_predictions
from multicourse.finetune.settings import FinetuneSettings
from multicourse.finetune.summaries import Summary
from multicourse.finetune.task.findings import expecting
from multicourse.finetune.task.task import Task
from multicourse.io.atomic import remove_folder
from multicourse.models.loading import TASK_MODEL
from multicourse.runs.folder import CHECKPOINTS, claim_run_folder, protect_inputs
from multicourse.train.cluster import Cluster, world_size
from multicourse.train.hardware import local_device
from multicourse.train.layout import Layout
from multicourse.workflows.domains import Domain, checked_sources, files_in, read_domains
from multicourse.workflows.robust_report import row_of
from multicourse.workflows.settings import RobustSettings, SoupSettings
from multicourse.workflows.soup import make_soup

COMMAND = "robust"
PARTS = QUESTIONS, FIRST, DOMAINS = "questions", "first-stage", "domains"
AT_THE_END = 10**9  # as --eval-every, so that no dev set chooses a step
SET_BY_THE_RECIPE = {"model", "tasks", "data", "out", "algorithm", "share_head", "resemble", "max_minutes", "dry_run"}


class _Stopped(Exception):
    """A run saved its work and stopped, so the recipe does too."""


def train_robust(settings: RobustSettings) -> dict[str, Any]:
    """Run the recipe for question answering in new domains, or resume it, and return each step's scores."""
    if world_size() > 1:
        raise InputError(
            "The recipe runs in one process. Launch `multitask` or `meta`, and give its result as --model."
        )
    deadline = time.monotonic() + 60 * (settings.max_minutes or math.inf)
    protect_inputs(settings, settings.model, *settings.train, *settings.test, *settings.sources)
    with claim_run_folder(settings, COMMAND) as folder:
        domains, origin = read_domains(settings), SourceModel.load(settings.model)
        inference_config(settings, Task(name="qa", kind="qa"), None, origin.config, origin.tokenizer)
        if settings.augment:
            settings = settings.replace(synonyms=Augmenter.load(settings).source)
        recipe = Recipe(settings, domains, folder.path, deadline)
        data = [_rehearsed(settings, domains), {domain.name: domain.fingerprint for domain in domains}]
        work = Work(COMMAND, settings, origin.fingerprint, data, parts=PARTS)
        summary = work.done_in(
            folder.path, Cluster(local_device()), lambda _: recipe.run(), overwrite=settings.overwrite
        )
    if not summary["finished"]:
        say(f"Saved and stopped. To resume, run the same command with --out {folder.path}")
    return summary


def _rehearsed(settings: RobustSettings, domains: Sequence[Domain]) -> list[str]:
    """Set up every kind of run on a few questions, so that none fails after hours. Gives the sources' checksums."""
    Layout.plan(TrainingSettings.load(**settings.model_dump(include={"batch_size", "micro_batch_size", "precision"})))
    with TemporaryDirectory() as scratch:
        samples = Path(scratch) / "sources"
        checksums = checked_sources(settings, domains, samples)
        recipe = Recipe(settings.replace(sources=[samples] * bool(checksums)), domains, Path(scratch), math.inf)
        recipe.write_questions()
        with hushed():
            for stage in settings.first_stage:
                own: Any = recipe.first_settings(stage, settings.model)
                (MultitaskRun(own) if stage == "plain" else TasksMetaRun(own)).prepared()
    return checksums


@dataclass
class Recipe:
    settings: RobustSettings
    domains: Sequence[Domain]
    out: Path
    deadline: float
    answers: dict[str, dict[str, list[Path]]] = field(default_factory=dict)  # by step and domain, a file for each seed

    def run(self) -> Summary:
        try:
            self.write_questions()
            start = self._first_stage()
            domains = {domain.name: self._adapt(domain, start) for domain in self.domains}
        except _Stopped:
            return {"finished": False}
        steps = {step: row_of(files, self.domains) for step, files in self.answers.items()}
        return {"finished": True, "steps": steps, "domains": domains, "synonyms": self.settings.synonyms}

    def write_questions(self) -> None:
        for domain in self.domains:
            parts = {"fitting": domain.fitting, "choosing": domain.choosing, "test": domain.test}
            for part, examples in (parts | {"all": [*domain.fitting, *domain.choosing]}).items():
                write_squad(self._questions(domain, part), map(exactly_placed, examples))

    def first_settings(self, stage: str, model: str | Path) -> MixSettings:
        settings = self.settings
        own = [self._questions(domain, "fitting") for domain in self.domains]
        options = {name.replace("-", "_"): value for name, value in getattr(settings, f"{stage}_options").items()}
        if fixed := sorted(options.keys() & SET_BY_THE_RECIPE):
            raise InputError(f"--{stage}-options cannot set {fixed[0]}.")
        shared = self._shared() | {"model": model, "tasks": [*files_in(settings.sources), *own * settings.mix_in]}
        shared |= {"share_head": True, "resemble": own * settings.importance, "task_weights": settings.source_weights}
        shared |= settings.model_dump(
            include=set(ReadingSettings.model_fields) - {"text_field", "label_field", "encoding"}
        )
        shared |= {"kind": "qa", "dev_rows": 500, "batch_size": settings.batch_size, "out": self.out / FIRST / stage}
        if stage == "plain":
            return MultitaskSettings.load(**shared | options)
        return MetaSettings.load(**shared | options, algorithm=stage)

    def _first_stage(self) -> str | Path:
        model: str | Path = self.settings.model
        if _answers_questions(self.settings.model):
            self._answer_all("untouched", model)
        for stage in self.settings.first_stage:
            say(f"\nThe first stage: {stage}.")
            self._train(train_multitask if stage == "plain" else train_meta, self.first_settings(stage, model))
            model = self.out / FIRST / stage
            self._answer_all(stage, model)
        return model

    def _adapt(self, domain: Domain, start: str | Path) -> Summary:
        settings, folder = self.settings, self.out / DOMAINS / domain.name
        shared = self._shared() | settings.model_dump(include={"epochs", "steps", "batch_size"})
        shared |= {"model": start, "dev": self._questions(domain, "choosing"), "eval_every": AT_THE_END}
        shared |= {"head_seed": settings.seed}  # or seeds with new heads would make no soup
        facts: Summary = {"lr": settings.lr[0], "shared_passages": domain.shared_passages}
        if len(settings.lr) > 1:
            say(f"\n{domain.name}: choosing the rate.")
            trying = FinetuneSettings.load(
                **shared, train=self._questions(domain, "fitting"), lr=settings.lr, out=folder / "rates"
            )
            grid = self._train(finetune_model, trying)
            _remove_weights(folder / "rates")
            facts |= {"lr": grid["lr"], "rates": [[point["lr"], point["metrics"]["f1"]] for point in grid["grid"]]}

        # A no-answer threshold has to be tuned on questions that were not trained on.
        shared |= {"train": self._questions(domain, "fitting" if domain.has_unanswerable else "all")}
        shared |= {"lr": facts["lr"], "seeds": settings.seeds}
        editing = settings.model_dump(include={"augment", *EditSettings.model_fields})
        steps: dict[str, Any] = {"fine-tuned": {}} | ({"augmented": editing} if settings.augment else {})
        for step, options in steps.items():
            say(f"\n{domain.name}: {step}, at rate {facts['lr']:g}. Only the scores on --test will count.")
            with expecting("overlap"):  # dev is among these questions, and chooses nothing
                runs = self._train(finetune_model, FinetuneSettings.load(**shared, **options, out=folder / step))
            members = [folder / step / name for name in runs.get("runs", [""])]
            files = [
                self._answer(domain, step, model, f"-{seed}")
                for model, seed in zip(members, runs.get("seeds", [settings.seed]), strict=True)
            ]
            if step != list(steps)[-1]:
                _remove_weights(folder / step)
        if len(members) == 1:
            return facts | {"model": str(members[0].relative_to(self.out))}

        voted = folder / "answers" / "vote.json"
        with hushed():
            vote = vote_predictions(VoteSettings.load(predictions=files, kind="qa", out=voted, overwrite=True))
            if not (folder / "soup").exists():
                make_soup(SoupSettings.load(models=members, out=folder / "soup"))
        self.answers.setdefault("vote", {})[domain.name] = [voted]
        self._answer(domain, "soup", folder / "soup")
        return facts | {"agreement": vote["agreement"], "model": str((folder / "soup").relative_to(self.out))}

    def _shared(self) -> dict[str, Any]:
        names = {*WindowSettings.model_fields, "seed", "precision", "micro_batch_size"}
        return self.settings.model_dump(include=names)

    def _train(self, command: Callable[[Any], Summary], settings: MixSettings | FinetuneSettings) -> Summary:
        left = (self.deadline - time.monotonic()) / 60
        summary = command(settings.replace(max_minutes=max(left, 1e-9) if math.isfinite(left) else None))
        if not summary["finished"]:
            raise _Stopped
        remove_folder(Path(summary["out"]) / CHECKPOINTS)
        return summary

    def _answer_all(self, step: str, model: str | Path) -> None:
        for domain in self.domains:
            self._answer(domain, step, model)

    def _answer(self, domain: Domain, step: str, model: str | Path, seed: str = "") -> Path:
        path = self.out / DOMAINS / domain.name / "answers" / f"{step}{seed}.json"
        if not path.exists():
            say(f"{domain.name}: answering with {step}{seed}.")
            options = self.settings.model_dump(include={*WindowSettings.model_fields, "precision"})
            asked = self._questions(domain, "test")
            predict_file(PredictSettings.load(**options, model=model, input=asked, out=path, overwrite=True))
        self.answers.setdefault(step, {}).setdefault(domain.name, []).append(path)
        return path

    def _questions(self, domain: Domain, part: str) -> Path:
        return self.out / QUESTIONS / part / f"{domain.name}.json"


def _remove_weights(run: Path) -> None:
    """Of runs whose scores are all that is needed. They stay finished."""
    for model in (run / TASK_MODEL, *run.glob(f"*/{TASK_MODEL}")):
        remove_folder(model)


def _answers_questions(model: str) -> bool:
    try:
        return SavedModel.open(model).task.kind == "qa"
    except InputError:
        return False
