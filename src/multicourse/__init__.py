"""Pretrain text encoders with multi-perspective courses, and fine-tune them.

The names in `__all__` are the public API, which later releases keep working. Submodules are private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from multicourse.analysis.probing import probe_layers
    from multicourse.analysis.settings import ProbeSettings, SimilaritySettings
    from multicourse.analysis.similarity import compare_layers
    from multicourse.courses.choosing import Draws
    from multicourse.courses.course import NO_TOKEN, Corruption, Course
    from multicourse.courses.sequences import Sequences
    from multicourse.errors import InputError, MulticourseError
    from multicourse.finetune.augment.augmenting import augment_file
    from multicourse.finetune.augment.settings import AugmentSettings
    from multicourse.finetune.job import finetune_model
    from multicourse.finetune.meta.fewshot import learn_fewshot
    from multicourse.finetune.meta.meta import train_meta
    from multicourse.finetune.meta.settings import FewshotSettings, MetaSettings
    from multicourse.finetune.multitask.multitask import train_multitask
    from multicourse.finetune.multitask.settings import MultitaskSettings
    from multicourse.finetune.predict.evaluate import evaluate_model
    from multicourse.finetune.predict.predict import predict_file
    from multicourse.finetune.predict.score import score_predictions
    from multicourse.finetune.predict.settings import (
        EvaluateSettings,
        PredictSettings,
        ScoreSettings,
        SubmissionSettings,
        VoteSettings,
    )
    from multicourse.finetune.predict.submission import write_submission
    from multicourse.finetune.predict.vote import vote_predictions
    from multicourse.finetune.settings import FinetuneSettings
    from multicourse.pretrain.corpus.prepare import prepare_corpus
    from multicourse.pretrain.corpus.settings import PrepareSettings
    from multicourse.pretrain.export import export_checkpoint
    from multicourse.pretrain.job import pretrain_encoder
    from multicourse.pretrain.settings import ExportSettings, PretrainSettings
    from multicourse.pretrain.tools.detect import detect_tokens
    from multicourse.pretrain.tools.ingredients import train_ingredients
    from multicourse.pretrain.tools.selfcheck import check_gradients
    from multicourse.pretrain.tools.settings import DetectSettings, IngredientsSettings, SelfcheckSettings
    from multicourse.report.page import write_report
    from multicourse.report.settings import ReportSettings
    from multicourse.workflows.pipeline.pipeline import run_pipeline
    from multicourse.workflows.pipeline.settings import PipelineSettings
    from multicourse.workflows.robust import train_robust
    from multicourse.workflows.settings import RobustSettings, SoupSettings
    from multicourse.workflows.soup import make_soup

__all__ = [
    "NO_TOKEN",
    "AugmentSettings",
    "Corruption",
    "Course",
    "DetectSettings",
    "Draws",
    "EvaluateSettings",
    "ExportSettings",
    "FewshotSettings",
    "FinetuneSettings",
    "IngredientsSettings",
    "InputError",
    "MetaSettings",
    "MulticourseError",
    "MultitaskSettings",
    "PipelineSettings",
    "PredictSettings",
    "PrepareSettings",
    "PretrainSettings",
    "ProbeSettings",
    "ReportSettings",
    "RobustSettings",
    "ScoreSettings",
    "SelfcheckSettings",
    "Sequences",
    "SimilaritySettings",
    "SoupSettings",
    "SubmissionSettings",
    "VoteSettings",
    "augment_file",
    "check_gradients",
    "compare_layers",
    "detect_tokens",
    "evaluate_model",
    "export_checkpoint",
    "finetune_model",
    "learn_fewshot",
    "make_soup",
    "predict_file",
    "prepare_corpus",
    "pretrain_encoder",
    "probe_layers",
    "run_pipeline",
    "score_predictions",
    "train_ingredients",
    "train_meta",
    "train_multitask",
    "train_robust",
    "vote_predictions",
    "write_report",
    "write_submission",
]

# Each name is imported on first use: torch takes seconds, and `--help` should not.
_HOMES = {
    "analysis.probing": ("probe_layers",),
    "analysis.settings": ("ProbeSettings", "SimilaritySettings"),
    "analysis.similarity": ("compare_layers",),
    "errors": ("InputError", "MulticourseError"),
    "courses.choosing": ("Draws",),
    "courses.course": ("NO_TOKEN", "Corruption", "Course"),
    "courses.sequences": ("Sequences",),
    "finetune.augment.augmenting": ("augment_file",),
    "finetune.predict.evaluate": ("evaluate_model",),
    "finetune.job": ("finetune_model",),
    "finetune.predict.score": ("score_predictions",),
    "finetune.meta.fewshot": ("learn_fewshot",),
    "finetune.meta.meta": ("train_meta",),
    "finetune.meta.settings": ("FewshotSettings", "MetaSettings"),
    "finetune.multitask.multitask": ("train_multitask",),
    "finetune.multitask.settings": ("MultitaskSettings",),
    "finetune.predict.predict": ("predict_file",),
    "finetune.predict.submission": ("write_submission",),
    "finetune.predict.vote": ("vote_predictions",),
    "finetune.settings": (
        "AugmentSettings",
        "EvaluateSettings",
        "FinetuneSettings",
        "PredictSettings",
        "ScoreSettings",
        "SubmissionSettings",
        "VoteSettings",
    ),
    "pretrain.corpus.prepare": ("prepare_corpus",),
    "pretrain.corpus.settings": ("PrepareSettings",),
    "pretrain.tools.detect": ("detect_tokens",),
    "pretrain.export": ("export_checkpoint",),
    "pretrain.tools.ingredients": ("train_ingredients",),
    "pretrain.job": ("pretrain_encoder",),
    "pretrain.tools.selfcheck": ("check_gradients",),
    "pretrain.settings": (
        "DetectSettings",
        "ExportSettings",
        "IngredientsSettings",
        "PretrainSettings",
        "SelfcheckSettings",
    ),
    "report.page": ("write_report",),
    "report.settings": ("ReportSettings",),
    "workflows.pipeline.pipeline": ("run_pipeline",),
    "workflows.pipeline.settings": ("PipelineSettings",),
    "workflows.robust": ("train_robust",),
    "workflows.settings": ("RobustSettings", "SoupSettings"),
    "workflows.soup": ("make_soup",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"multicourse.{home}"), name)
    raise AttributeError(f"module 'multicourse' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
