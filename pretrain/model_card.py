"""The README.md of an exported model."""

from collections.abc import Mapping
from typing import Any

from multicourse.pretrain.model.blueprint import Blueprint

CARD = """\
---
library_name: transformers
tags: [multicourse, electra]
---

# {title}

A {config.model_type} model of {config.num_hidden_layers} layers and width {config.hidden_size}, pretrained with \
multicourse {origin} for {step:,} steps on {tokens:,} tokens. {purpose}

```python
from transformers import {auto_class}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
model = {auto_class}.from_pretrained(folder)
```

Courses: {courses}. Sequence length {settings[seq_len]}, batch size {settings[batch_size]}, \
learning rate {settings[lr]}, seed {settings[seed]}.
"""
PARTS = {
    "encoder": (
        "AutoModel",
        "It is the discriminator, meant for fine-tuning. `multicourse detect` uses the detection heads beside it.",
    ),
    "generator": ("AutoModelForMaskedLM", "It wrote the tokens that the encoder learned to detect."),
}


def model_card(part: str, blueprint: Blueprint, record: Mapping[str, Any], position: Mapping[str, Any]) -> str:
    auto_class, purpose = PARTS[part]
    if not blueprint.findings:
        purpose = "It learned masked language modelling. generator/ is encoder/ with the head for that."
    is_encoder, settings = part == "encoder", record["settings"]
    origin = "from trained weights" if blueprint.inherited else "from scratch"
    if parent := record.get("parent"):
        origin = f"from step {parent['step']:,} of the run `{parent['name'].replace('`', '')}`"
    skipped = ", ".join(settings.get("skip_losses", []))
    card = CARD.format(
        title=part.capitalize(),
        config=blueprint.encoder if is_encoder else blueprint.generator,
        origin=origin,
        step=position["step"],
        tokens=position["tokens"],
        purpose=purpose,
        auto_class=auto_class,
        courses=", ".join(settings["courses"]) + f"; without the losses {skipped}" * bool(skipped),
        settings=settings,
    )
    wanted = ("/auc", "/recall") if is_encoder else ("/accuracy", "/mlm", "/slm")
    figures = position["evaluation"].items()
    rows = [f"| {name} | {value:.3f} |\n" for name, value in figures if name.endswith(wanted) and value is not None]
    return card + ("\n| Latest held-out figure | Value |\n|---|---|\n" + "".join(rows) if rows else "")
