"""The commands of the pretraining stage."""

from multicourse.core.command import Command
from multicourse.pretrain.corpus.settings import PrepareSettings

PREPARE = Command(
    "prepare",
    "Turn raw text into memory-mapped tokens with a held-out split.",
    PrepareSettings,
    "multicourse.pretrain.corpus.prepare:prepare_corpus",
)

COMMANDS = (PREPARE,)
