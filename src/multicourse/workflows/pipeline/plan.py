"""From the pipeline's file to each stage's settings, in which each takes what the one before gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from multicourse.commands import FINETUNE, INGREDIENTS, META, MULTITASK, PREPARE, PRETRAIN, PROBE, SOUP
from multicourse.config.command import Command
from multicourse.errors import InputError
from multicourse.finetune.task.task import is_built_in, task_names
from multicourse.pretrain.corpus.settings import CorpusSettings
from multicourse.pretrain.tools.ingredient_settings import chosen
from multicourse.workflows.pipeline.demo_data import placed
from multicourse.workflows.pipeline.settings import STAGES, PipelineSettings

COMMANDS = {own.name: own for own in (PREPARE, PRETRAIN, INGREDIENTS, SOUP, MULTITASK, META, FINETUNE, PROBE)}
TRAINING = ("pretrain", "ingredients", "multitask", "meta", "finetune")
GIVES_AN_ENCODER = ("pretrain", "soup", "multitask", "meta")
SET_BY_THE_PIPELINE = {"out", "overwrite", "dry_run", "max_minutes", "model", "models", "from_", "runs"}


@dataclass(frozen=True)
class Step:
    command: Command
    settings: Any
    reads: list["Step"]  # those whose results it takes

    @property
    def name(self) -> str:
        return self.command.name

    @property
    def path(self) -> Path:
        return Path(self.settings.out)

    @property
    def results(self) -> list[Path]:
        """The folders that it must finish."""
        return [self.path / own for own in chosen(self.settings.only)] if self.name == "ingredients" else [self.path]


@contextmanager
def in_stage(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def own_options(pipeline: PipelineSettings, name: str) -> dict[str, Any]:
    options = dict(pipeline.sections[name])
    if fixed := sorted(options.keys() & SET_BY_THE_PIPELINE):
        raise InputError(f"The pipeline sets {fixed[0].rstrip('_')} itself. Leave it out.")
    return options


def planned(pipeline: PipelineSettings, out: Path, demo_data: Path) -> list[Step]:
    steps: dict[str, Step] = {}
    for name in (name for name in STAGES if name in pipeline.sections):
        with in_stage(name):
            settings, reads = _settings(name, pipeline, steps, demo_data)
            steps[name] = Step(COMMANDS[name], settings.replace(out=out / name), [steps[own] for own in reads])
    return list(steps.values())


def _settings(name: str, pipeline: PipelineSettings, before: dict[str, Step], demo_data: Path) -> tuple[Any, list[str]]:
    def load(stage: str, **given: Any) -> Any:
        options, kind = placed(own_options(pipeline, stage), demo_data), COMMANDS[stage].settings
        configs = options.pop("config", [])
        shared = {"seed", *(("deepspeed", "precision") if stage in TRAINING else ())} & kind.model_fields.keys()
        given = {key: value for key, value in given.items() if value} | pipeline.model_dump(
            include=shared, exclude_none=True
        )
        return kind.load(*map(str, configs if isinstance(configs, list) else [configs]), **given | options)

    encoders = [stage for stage in GIVES_AN_ENCODER if stage in before]
    prepared = [before["prepare"].path] if "prepare" in before else []
    if name == "prepare":
        if "pretrain" not in pipeline.sections:
            return load(name, corpus=pipeline.corpus), []
        with in_stage("pretrain"):
            later = load("pretrain", corpus=pipeline.corpus, init_from=pipeline.model)
        text = later.model_dump(include=set(CorpusSettings.model_fields), exclude_defaults=True)
        return load(name, **text | {"tokenizer": later.tokenizer or later.init_from or later.generator}), []
    if name == "pretrain":
        settings = load(name, corpus=pipeline.corpus, init_from=pipeline.model)
        if not prepared:
            return settings, []
        return settings.replace(corpus=prepared, corpus_weights=[], tokenizer=None), ["prepare"]
    if name == "ingredients":
        return load(name, from_=before["pretrain"].path, corpus=prepared), ["pretrain"]
    if name == "soup":
        settings = load(name, models=before["ingredients"].results)
        needs_text = settings.is_scored and not (settings.names_a_task or settings.corpus)
        settings = settings.replace(corpus=prepared) if needs_text else _with_data(settings, [settings.task], pipeline)
        return settings, ["ingredients"]
    if name == "probe":
        models = [*filter(None, [pipeline.model]), *(before[stage].path for stage in encoders)]
        reader = before.get("prepare") or before.get("pretrain")
        text = (
            reader.settings.model_dump(include={"corpus", "text_field", "encoding"})
            if reader
            else {"corpus": pipeline.corpus}
        )
        return load(name, model=models, **{} if {"data", "corpus"} & pipeline.sections[name].keys() else text), encoders
    settings = load(name, model=before[encoders[-1]].path if encoders else pipeline.model)
    return _with_data(settings, settings.task if name == "finetune" else settings.tasks, pipeline), encoders[-1:]


def _with_data(settings: Any, tasks: list[Any], pipeline: PipelineSettings) -> Any:
    is_wanted = any(map(is_built_in, task_names(list(filter(None, tasks))))) and not getattr(settings, "train", None)
    return settings.replace(data=pipeline.data) if pipeline.data and is_wanted and not settings.data else settings
