"""Every command: its name, its settings and its function. Imports nothing heavy, so `--help` is quick."""

from multicourse.analysis.settings import ProbeSettings, SimilaritySettings
from multicourse.config.command import Command
from multicourse.finetune.augment.settings import AugmentSettings
from multicourse.finetune.meta.settings import FewshotSettings, MetaSettings
from multicourse.finetune.multitask.settings import MultitaskSettings
from multicourse.finetune.predict.settings import (
    EvaluateSettings,
    PredictSettings,
    ScoreSettings,
    SubmissionSettings,
    VoteSettings,
)
from multicourse.finetune.settings import FinetuneSettings
from multicourse.pretrain.corpus.settings import PrepareSettings
from multicourse.pretrain.settings import ExportSettings, PretrainSettings
from multicourse.pretrain.tools.settings import DetectSettings, IngredientsSettings
from multicourse.report.settings import ReportSettings
from multicourse.selfcheck.settings import SelfcheckSettings
from multicourse.soup.settings import SoupSettings
from multicourse.workflows.pipeline.settings import PipelineSettings
from multicourse.workflows.settings import RobustSettings

PREPARE = Command(
    "prepare",
    "Turn raw text into memory-mapped tokens with a held-out split.",
    PrepareSettings,
    "multicourse.pretrain.corpus.prepare:prepare_corpus",
)
PRETRAIN = Command(
    "pretrain",
    "Pretrain an encoder. With no options, a three-minute demo that needs no download.",
    PretrainSettings,
    "multicourse.pretrain.job:pretrain_encoder",
)
INGREDIENTS = Command(
    "ingredients",
    "Branch a pretraining run into the 14 combinations of the self-correction losses, for a soup.",
    IngredientsSettings,
    "multicourse.pretrain.tools.ingredients:train_ingredients",
)
DETECT = Command(
    "detect",
    "Show which tokens of a text look replaced, swapped or inserted.",
    DetectSettings,
    "multicourse.pretrain.tools.detect:detect_tokens",
    show="multicourse.pretrain.tools.detect:show_detections",
)
EXPORT = Command(
    "export",
    "Write the encoder and the generator of any checkpoint.",
    ExportSettings,
    "multicourse.pretrain.export:export_checkpoint",
)
SELFCHECK = Command(
    "selfcheck",
    "Under your launcher, check that distributed gradients equal a single process's.",
    SelfcheckSettings,
    "multicourse.selfcheck.check:check_gradients",
)


SOUP = Command(
    "soup",
    "Merge ingredients, checkpoints or fine-tuned models into one, by a mean of their weights.",
    SoupSettings,
    "multicourse.soup.command:make_soup",
    show="multicourse.soup.report:show_soup",
)
ROBUST = Command(
    "robust",
    "Adapt a question-answering model to new domains from about a hundred questions each.",
    RobustSettings,
    "multicourse.workflows.robust:train_robust",
    show="multicourse.workflows.robust_report:show_robust",
)
REPORT = Command(
    "report",
    "Write one HTML page of any runs' curves, health and results.",
    ReportSettings,
    "multicourse.report.page:write_report",
    show="multicourse.report.page:show_report",
)
PIPELINE = Command(
    "pipeline",
    "Run every stage, from raw text to a fine-tuned model and a report, from one YAML file.",
    PipelineSettings,
    "multicourse.workflows.pipeline.job:run_pipeline",
    show="multicourse.workflows.pipeline.job:show_pipeline",
    takes_configs=True,
)


FINETUNE = Command(
    "finetune",
    "Train an encoder on a built-in task, on all of GLUE, or on your own labelled file.",
    FinetuneSettings,
    "multicourse.finetune.sweep:finetune_model",
    show="multicourse.finetune.report:show_training",
)
EVALUATE = Command(
    "evaluate",
    "Score a task model, ours or the hub's, on labelled data.",
    EvaluateSettings,
    "multicourse.finetune.predict.evaluate:evaluate_model",
    show="multicourse.finetune.report:show_scores",
)
PREDICT = Command(
    "predict",
    "Add a task model's predictions to the rows of a file.",
    PredictSettings,
    "multicourse.finetune.predict.predict:predict_file",
)
SCORE = Command(
    "score",
    "Mark a file of predictions against labelled data.",
    ScoreSettings,
    "multicourse.finetune.predict.score:score_predictions",
    show="multicourse.finetune.report:show_scores",
)
SUBMISSION = Command(
    "submission",
    "Write the zip for GLUE's server from a `--task glue` run, or check one. Nothing is uploaded.",
    SubmissionSettings,
    "multicourse.finetune.predict.submission:write_submission",
)
MULTITASK = Command(
    "multitask",
    "Train one encoder on several tasks at once, with a head for each (MT-DNN).",
    MultitaskSettings,
    "multicourse.finetune.multitask.job:train_multitask",
    show="multicourse.finetune.report:show_encoder",
)
META = Command(
    "meta",
    "Train an encoder to adapt quickly, by MAML, FOMAML, Reptile or ANIL.",
    MetaSettings,
    "multicourse.finetune.meta.job:train_meta",
    show="multicourse.finetune.report:show_encoder",
)
FEWSHOT = Command(
    "fewshot",
    "Score an encoder on few-shot episodes, or make a classifier from a handful of examples.",
    FewshotSettings,
    "multicourse.finetune.meta.fewshot:learn_fewshot",
    show="multicourse.finetune.report:show_fewshot",
)
AUGMENT = Command(
    "augment",
    "Add edited copies to a labelled file, with its labels and answers intact.",
    AugmentSettings,
    "multicourse.finetune.augment.augmenting:augment_file",
)
VOTE = Command(
    "vote",
    "Take the majority of several models' labels or answers.",
    VoteSettings,
    "multicourse.finetune.predict.vote:vote_predictions",
    show="multicourse.finetune.report:show_vote",
)


PROBE = Command(
    "probe",
    "Find what each layer of a frozen encoder knows, by SentEval's tasks or ones built from your text.",
    ProbeSettings,
    "multicourse.analysis.probing:probe_layers",
    show="multicourse.analysis.display:show_probes",
)
SIMILARITY = Command(
    "similarity",
    "Compare two encoders layer by layer with CCA and CKA, or one before and after an inner loop.",
    SimilaritySettings,
    "multicourse.analysis.similarity:compare_layers",
    show="multicourse.analysis.display:show_similarity",
)


COMMANDS = {
    command.name: command
    for command in (
        PREPARE,
        PRETRAIN,
        INGREDIENTS,
        DETECT,
        EXPORT,
        SELFCHECK,
        SOUP,
        ROBUST,
        REPORT,
        PIPELINE,
        MULTITASK,
        META,
        FEWSHOT,
        FINETUNE,
        EVALUATE,
        PREDICT,
        SCORE,
        SUBMISSION,
        AUGMENT,
        VOTE,
        PROBE,
        SIMILARITY,
    )
}
