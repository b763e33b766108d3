"""The commands of the fine-tuning stage."""

from multicourse.core.command import Command
from multicourse.finetune.meta.settings import FewshotSettings, MetaSettings
from multicourse.finetune.multitask.settings import MultitaskSettings
from multicourse.finetune.settings import (
    AugmentSettings,
    EvaluateSettings,
    FinetuneSettings,
    PredictSettings,
    ScoreSettings,
    SubmissionSettings,
    VoteSettings,
)

FINETUNE = Command(
    "finetune",
    "Train an encoder on a built-in task, on all of GLUE, or on your own labelled file.",
    FinetuneSettings,
    "multicourse.finetune.finetuning:finetune_model",
    show="multicourse.finetune.report:show_training",
)
EVALUATE = Command(
    "evaluate",
    "Score a task model, ours or the hub's, on labelled data.",
    EvaluateSettings,
    "multicourse.finetune.evaluation:evaluate_model",
    show="multicourse.finetune.report:show_scores",
)
PREDICT = Command(
    "predict",
    "Add a task model's predictions to the rows of a file.",
    PredictSettings,
    "multicourse.finetune.prediction:predict_file",
)
SCORE = Command(
    "score",
    "Mark a file of predictions against labelled data.",
    ScoreSettings,
    "multicourse.finetune.marking:score_predictions",
    show="multicourse.finetune.report:show_scores",
)
SUBMISSION = Command(
    "submission",
    "Write the zip for GLUE's server from a `--task glue` run, or check one. Nothing is uploaded.",
    SubmissionSettings,
    "multicourse.finetune.submission:write_submission",
)
MULTITASK = Command(
    "multitask",
    "Train one encoder on several tasks at once, with a head for each (MT-DNN).",
    MultitaskSettings,
    "multicourse.finetune.multitask.multitask:train_multitask",
    show="multicourse.finetune.meta.report:show_encoder",
)
META = Command(
    "meta",
    "Train an encoder to adapt quickly, by MAML, FOMAML, Reptile or ANIL.",
    MetaSettings,
    "multicourse.finetune.meta.meta:train_meta",
    show="multicourse.finetune.meta.report:show_encoder",
)
FEWSHOT = Command(
    "fewshot",
    "Score an encoder on few-shot episodes, or make a classifier from a handful of examples.",
    FewshotSettings,
    "multicourse.finetune.meta.fewshot:learn_fewshot",
    show="multicourse.finetune.meta.report:show_fewshot",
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
    "multicourse.finetune.voting:vote_predictions",
    show="multicourse.finetune.report:show_vote",
)

COMMANDS = (MULTITASK, META, FEWSHOT, FINETUNE, EVALUATE, PREDICT, SCORE, SUBMISSION, AUGMENT, VOTE)
