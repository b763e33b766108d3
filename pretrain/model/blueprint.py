"""All that is needed to rebuild a run's networks, without their weights. A run folder keeps it in blueprint/."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from multicourse.courses.curriculum import AUXILIARY_LOSSES
from multicourse.io.atomic import new_folder, read_versioned_json, write_json
from multicourse.models.loading import load_config
from multicourse.models.pooling import Pooling
from multicourse.models.tokenization import load_tokenizer
from multicourse.pretrain.model.settings import ShapeSettings

FORMAT = 2
FOLDER, DESCRIPTION = "blueprint", "blueprint.json"
PLAIN = "sharing", "findings", "shared_head", "inherited"


@dataclass(frozen=True)
class Blueprint:
    encoder: Any  # transformers configs
    generator: Any
    tokenizer: Any
    sharing: str  # tied, disentangled, none, or whole: the encoder is the generator's body
    findings: dict[str, str]  # for each course, the word for a token that it flags
    shared_head: bool
    inherited: list[str]  # the parts that came trained: discriminator, generator, heads.<name>
    auxiliary: tuple[str, ...] = ()  # the auxiliary losses that have a head
    pooling: Pooling | None = None  # if the encoder came as a sentence encoder
    teacher: Any = None  # a config too

    def save(self, run: Path) -> None:
        with new_folder(run / FOLDER) as folder:
            self.encoder.save_pretrained(folder / "discriminator")
            if self.pooling:
                self.pooling.write(folder / "discriminator")
            self.generator.save_pretrained(folder / "generator")
            if self.teacher:
                self.teacher.save_pretrained(folder / "teacher")
            self.tokenizer.save_pretrained(folder)
            plain = {name: getattr(self, name) for name in PLAIN}
            heads = {loss.head_name: name in self.auxiliary for name, loss in AUXILIARY_LOSSES.items()}
            write_json(folder / DESCRIPTION, {"format": FORMAT, **plain, **heads})

    @staticmethod
    def load(run: Path) -> "Blueprint":
        folder = run / FOLDER
        stored = read_versioned_json(folder / DESCRIPTION, FORMAT)
        encoder, generator = (load_config(str(folder / part)) for part in ("discriminator", "generator"))
        auxiliary = tuple(name for name, loss in AUXILIARY_LOSSES.items() if stored.get(loss.head_name))
        plain = {name: stored[name] for name in PLAIN}
        pooling = Pooling.read(str(folder / "discriminator"))
        teacher = load_config(str(folder / "teacher")) if (folder / "teacher").is_dir() else None
        parts: dict[str, Any] = {"auxiliary": auxiliary, "pooling": pooling, "teacher": teacher}
        return Blueprint(encoder, generator, load_tokenizer(str(folder)), **parts, **plain)


def shape_of(config: Any) -> str:
    return f"{config.num_hidden_layers} x {config.hidden_size}"


def new_config(shape: ShapeSettings, tokenizer: Any, layers: int, width: int) -> Any:
    """The config of a new encoder, or of its generator, which differs in `layers` and `width`."""
    gated = shape.architecture == "modernbert"
    feed_forward = shape.feed_forward_width or (shape.width * 3 // 2 if gated else shape.width * 4)
    common = {
        "vocab_size": len(tokenizer),
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": shape.heads * width // shape.width,
        "intermediate_size": feed_forward * width // shape.width,
        "max_position_embeddings": shape.max_positions,
        "initializer_range": shape.init_std,
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": tokenizer.cls_token_id,
        "eos_token_id": tokenizer.sep_token_id,
    }
    particular: dict[str, dict[str, Any]] = {
        "electra": {"embedding_size": shape.embedding_width or shape.width},
        "mpnet": {"max_position_embeddings": shape.max_positions + 2},  # its positions start at 2
        "modernbert": {
            "cls_token_id": tokenizer.cls_token_id,
            "sep_token_id": tokenizer.sep_token_id,
            "local_attention": shape.local_window,
            # Counted from the top, so that even a generator of one layer sees where a swapped token went.
            "layer_types": [
                "sliding_attention" if above % shape.global_every else "full_attention"
                for above in reversed(range(layers))
            ],
            "classifier_pooling": "mean",  # no loss teaches the opening token to sum up the text
        },
    }
    return AutoConfig.for_model(shape.architecture, **common | particular[shape.architecture])
