"""The options that give a new encoder its shape. Imports nothing heavy, so `--help` is quick."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from multicourse.config.settings import Settings

Width = Annotated[int, Field(gt=0, le=65536)]
Depth = Annotated[int, Field(gt=0, le=512)]


class ShapeSettings(Settings):
    """The shape of a new encoder, which --init-from replaces."""

    architecture: Literal["modernbert", "electra", "mpnet"] = "modernbert"
    """The transformers body. mpnet is BERT's layers with a relative position bias."""
    layers: Depth = 3
    """The encoder's depth. With --corpus or --train-minutes, the defaults of the shape follow from the corpus and the
    hardware."""
    width: Width = 64
    """The encoder's hidden size. Above 128, it changes the defaults of --lr, --init-std and --local-window."""
    heads: PositiveInt = 2
    """Attention heads. From --width 128 on, the default follows the width."""
    feed_forward_width: Width | None = None
    """The feed-forward layers' width. Without it, 4 times --width, or 1.5 times for ModernBERT's gated layers."""
    embedding_width: Width | None = None
    """electra only: the width of the embedding tables. Without it, --width."""
    generator_width: Width | None = None
    """electra only: the generator's hidden size. Without it, --width."""
    max_positions: Annotated[int, Field(ge=8, le=65536)] = 512
    """The longest input that the encoder will ever take."""
    local_window: Annotated[int, Field(ge=2)] = 4
    """modernbert only: how many tokens a local layer sees, half on each side. A wide encoder's default is 128."""
    global_every: PositiveInt = 3
    """modernbert only: the last layer, and one in so many below it, sees the whole document."""
    init_std: PositiveFloat = 0.08
    """The standard deviation of the first weights. Narrow models learn far sooner with more than BERT's 0.02, so the
    default falls as --width grows."""

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        head_width, left_over = divmod(self.width, self.heads)
        if left_over or (self.architecture == "modernbert" and head_width % 2):
            raise ValueError(f"--width {self.width} should be an even multiple of --heads {self.heads}.")
        if self.architecture != "electra" and {self.embedding_width, self.generator_width} - {None, self.width}:
            raise ValueError("--embedding-width and --generator-width need --architecture electra.")
        if (self.generator_width or self.width) % head_width:
            raise ValueError(f"--generator-width should be a multiple of the heads' width, {head_width}.")
        return self
