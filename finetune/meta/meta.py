"""`multicourse meta`: an encoder that adapts quickly, learned from data sets or from episodes."""

from typing import Any

from multicourse.finetune.meta.on_episodes import EpisodesMetaRun
from multicourse.finetune.meta.on_tasks import TasksMetaRun
from multicourse.finetune.meta.run import MetaRun, layout_of
from multicourse.finetune.meta.settings import SECOND_ORDER, MetaSettings
from multicourse.finetune.multitask.encoder_run import train_encoder

FIRST_ORDER_REMEDY = "Lower --micro-batch-size. The run can then resume."
SECOND_ORDER_REMEDY = "Second order keeps every inner step: take fewer or smaller ones, --freeze layers, or use fomaml."


def train_meta(settings: MetaSettings) -> dict[str, Any]:
    """Meta-train an encoder, or resume doing so. Under a launcher, every rank calls it."""
    layout_of(settings)  # what the devices cannot do is refused before any data is read
    run = TasksMetaRun if settings.tasks else EpisodesMetaRun
    remedy = SECOND_ORDER_REMEDY if settings.algorithm in SECOND_ORDER else FIRST_ORDER_REMEDY
    return train_encoder(MetaRun.command, settings, lambda: run(settings), remedy)
