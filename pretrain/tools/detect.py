"""`multicourse detect`: which tokens of a text look replaced, swapped or inserted."""

from typing import Any

import torch
from rich.console import Console
from rich.text import Text
from transformers import AutoModel

from multicourse.console import printable
from multicourse.errors import InputError
from multicourse.io.text import is_unicode
from multicourse.models.folder import locate
from multicourse.models.loading import load_model
from multicourse.models.packed import longest_input
from multicourse.models.tokenization import load_tokenizer, text_encoder
from multicourse.pretrain.model.heads import trained_heads
from multicourse.pretrain.tools.settings import DetectSettings
from multicourse.train.hardware import autocast, choose_precision, emulated_matmul, local_device

STYLES = {"replaced": "bold red", "swapped": "bold yellow", "inserted": "bold cyan"}


@torch.no_grad()
def detect_tokens(settings: DetectSettings) -> dict[str, Any]:
    """For each text, its tokens with their character spans, each course's probability, and a finding or None."""
    device = local_device()
    precision = choose_precision(settings.precision, device)
    heads = trained_heads(settings.model)
    if heads is None:
        raise InputError(
            f"{settings.model} has no detection heads. Give a run of `multicourse pretrain` that was taught "
            "--courses rtd,std,itd, which with --init-from must be asked for."
        )
    encoder, tokenizer = load_model(AutoModel, settings.model)[0], load_tokenizer(locate(settings.model))
    encoder.to(device)
    heads.to(device)
    reader, window = text_encoder(tokenizer), longest_input(encoder.config) - 2

    results = []
    for number, text in enumerate(settings.text, 1):
        if not is_unicode(text):
            raise InputError(f"Text {number} is not valid UTF-8.")
        encoding = reader.encode(text, add_special_tokens=False)
        if not encoding.ids:
            raise InputError(f"Text {number} is empty.")
        scores = []
        for piece in torch.tensor(encoding.ids).split(window):
            ids = torch.tensor([[tokenizer.cls_token_id, *piece.tolist(), tokenizer.sep_token_id]], device=device)
            with autocast(precision, device), emulated_matmul(precision, device):
                states = encoder(input_ids=ids).last_hidden_state[0, 1:-1]
                logits = torch.stack([heads.head_for(course)(states) for course in heads.findings], dim=1)
            scores += [dict(zip(heads.findings, row, strict=True)) for row in logits.float().sigmoid().tolist()]
        tokens = []
        for (start, end), by_course in zip(encoding.offsets, scores, strict=True):
            likeliest = max(by_course, key=by_course.__getitem__)
            finding = "tampered" if heads.shared else heads.findings[likeliest]
            flagged = by_course[likeliest] >= settings.threshold
            tokens.append(
                {
                    "text": text[start:end],
                    "start": start,
                    "end": end,
                    "probabilities": by_course,
                    "finding": finding if flagged else None,
                }
            )
        results.append({"text": text, "tokens": tokens})
    return {"results": results}


def show_detections(detections: dict[str, Any]) -> None:
    """Brackets as well as colours, so that a pipe or a plain terminal shows them too."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for result in detections["results"]:
        text, line, shown = result["text"], Text(), 0
        flagged = [token for token in result["tokens"] if token["finding"]]
        for token in flagged:
            if token["start"] >= shown:  # byte-level tokens can share a character
                line.append(printable(text[shown : token["start"]]))
                line.append(f"[{printable(token['text'])}]", STYLES.get(token["finding"], "bold magenta"))
                shown = token["end"]
        console.print(line.append(printable(text[shown:])))
        for token in flagged:
            console.print(f"  {_described(token)}  {token['finding']}")
        if not flagged:
            nearest = max(result["tokens"], key=lambda token: max(token["probabilities"].values()))
            console.print(f"  Nothing reaches --threshold. The nearest:\n  {_described(nearest)}")


def _described(token: dict[str, Any]) -> str:
    scores = "  ".join(f"{course} {probability:.2f}" for course, probability in token["probabilities"].items())
    return f"{printable(token['text']):<16}{scores}"
