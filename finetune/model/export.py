"""Saving a fine-tuned model as a folder that stock transformers loads, with its label names and a model card."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from multicourse.errors import InputError, MulticourseError, first_line
from multicourse.finetune.kinds.base import Kind
from multicourse.finetune.model.heads import Head, SavedHeads, form_of, read_trained_on
from multicourse.finetune.model.networks import body_fingerprint, longest_input, rescale_output
from multicourse.finetune.model.pooled import LAYOUTS, PooledClassifier, as_stock, require_same_answers
from multicourse.finetune.model.task_model import write_record
from multicourse.finetune.task.examples import Example
from multicourse.finetune.task.leakage import TrainedOn
from multicourse.finetune.task.task import Task
from multicourse.io.atomic import new_folder
from multicourse.models.loading import load_any_config, locate, quiet_transformers
from multicourse.models.tokenization import load_tokenizer
from multicourse.train.stage import Metrics

CARD = """\
---
library_name: transformers
tags: [multicourse]
---

# A model for {task.kind}

{parent}, fine-tuned with multicourse on {summary[train_examples]:,} examples of `{task.name}`. Learning rate \
{summary[lr]:g}, batch size {summary[batch_size]}, seed {summary[seed]}, inputs of up to {usage.seq_len} tokens. \
{history}

{loading}{pooling}

`multicourse predict --model FOLDER --input FILE --out FILE` runs it on a file.{threshold}

The dev set chose the step{also}, so new data will score a little lower.

| Dev metric | Value |
|---|---|
"""
STOCK_LOADING = """\
```python
from transformers import AutoModelFor{head}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelFor{head}.from_pretrained(folder)
```"""
CHOSEN_STEP = "These are the weights of step {summary[best_step]:,} of {summary[steps]:,}."
ALL_ROWS = """\
That model gave the dev scores below. This one is from the same recipe on all {summary[all_rows]:,} examples, dev's \
among them."""
POOLING = """

The last layer only takes the mean of the tokens for the classifier, and magnifies any change to its weights. To train \
the model further, use `multicourse finetune`, or freeze that layer and the head."""
CHECKED_ROWS = 8
OWN_LOADING = "transformers' `AutoModel` loads the encoder alone. What sits on it is in heads.safetensors."


@dataclass(frozen=True)
class SourceModel:
    """The model that fine-tuning starts from."""

    location: str
    config: Any
    tokenizer: Any
    fingerprint: str
    trained_on: TrainedOn
    beside: SavedHeads

    @staticmethod
    def load(location: str) -> "SourceModel":
        config, tokenizer = load_any_config(location), load_tokenizer(locate(location))
        if len(tokenizer) > config.vocab_size:
            raise InputError(
                f"{location} has a tokenizer of {len(tokenizer):,} tokens and embeds only {config.vocab_size:,}."
            )
        fingerprint, trained_on = body_fingerprint(location), read_trained_on(location)
        return SourceModel(location, config, tokenizer, fingerprint, trained_on, SavedHeads.read(location))

    @property
    def public_name(self) -> str:
        """A model gets shared, and a local path should not go with it."""
        path = Path(self.location).expanduser()
        return path.resolve().name if path.exists() else self.location

    @property
    def quoted_name(self) -> str:
        return "`" + self.public_name.replace("`", "'") + "`"


def export_model(
    path: Path,
    network: Any,
    kind: Kind,
    task: Task,
    source: SourceModel,
    summary: Mapping[str, Any],
    evaluation: Metrics,
    trained_on: TrainedOn,
    dev: Sequence[Example],
) -> None:
    rescale_output(network, kind.spread, kind.mean)
    if is_pooled := isinstance(network, PooledClassifier):
        pooled, network = network, as_stock(network)
        require_same_answers(pooled, network, kind.featurizer.padded(kind.features(dev[:CHECKED_ROWS])[:CHECKED_ROWS]))
    abstains, is_stock = kind.inference_config.threshold is not None, form_of(network) == "stock"
    card = CARD.format(
        task=task,
        summary=summary,
        usage=kind.inference_config,
        loading=STOCK_LOADING.format(head=kind.head) if is_stock else OWN_LOADING,
        pooling=POOLING if is_pooled and network.config.model_type in LAYOUTS else "",
        history=(ALL_ROWS if "all_rows" in summary else CHOSEN_STEP).format(summary=summary),
        parent=source.quoted_name,
        threshold=kind.threshold_note(),
        also=" and that threshold" if abstains else "",
    )
    card += "".join(
        f"| {name} | {evaluation.get(f'best_{name}', evaluation[name]) or 0:.4f} |\n" for name in task.scored_by
    )
    if not is_stock:
        export_encoder(
            path,
            network.base_model,
            SavedHeads({task.name: Head.from_network(network, task, kind.inference_config)}),
            source,
            card,
            trained_on,
        )
        return
    with _model_folder(path, network, source, card, trained_on) as folder:
        parent = {"name": source.public_name, "fingerprint": source.fingerprint, "head_seed": summary["head_seed"]}
        write_record(folder, task, kind.inference_config, parent)


def export_encoder(
    path: Path, body: Any, heads: SavedHeads, source: SourceModel, card: str, trained_on: TrainedOn
) -> None:
    """A bare encoder, with its heads beside it."""
    body.config.id2label, body.config.label2id = {0: "LABEL_0", 1: "LABEL_1"}, {"LABEL_0": 0, "LABEL_1": 1}
    body.config.problem_type = None
    seen = dict.fromkeys([*heads.seen_classes, *source.beside.seen_classes])
    heads = replace(heads, seen_classes=list(seen))
    with _model_folder(path, body, source, card, trained_on) as folder:
        heads.write(folder, {"name": source.public_name, "fingerprint": source.fingerprint})


@contextmanager
def _model_folder(path: Path, network: Any, source: SourceModel, card: str, trained_on: TrainedOn) -> Iterator[Path]:
    """`trained_on` is what this run trained on. What `source` had trained on is added."""
    source.tokenizer.model_max_length = longest_input(source.config, source.tokenizer)
    try:
        with quiet_transformers(), new_folder(path) as folder:
            network.save_pretrained(folder)
            source.tokenizer.save_pretrained(folder)
            (folder / "README.md").write_text(card, encoding="utf-8")
            (trained_on | source.trained_on).write(folder)
            yield folder
    except (OSError, SafetensorError) as error:
        raise MulticourseError(f"Cannot write the model: {first_line(error)}. The checkpoint is safe.") from error
