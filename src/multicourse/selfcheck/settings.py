"""The options of `multicourse selfcheck`. Imports nothing heavy, so `--help` is quick."""

from typing import Literal

from multicourse.config.training import DeviceSettings
from multicourse.pretrain.settings import CompileSettings


class SelfcheckSettings(DeviceSettings, CompileSettings):
    """The model to check with."""

    architecture: Literal["modernbert", "electra", "mpnet"] = "modernbert"
    """The transformers body."""
    sharing: Literal["tied", "disentangled", "none"] = "tied"
    """How generator and encoder share embeddings."""
