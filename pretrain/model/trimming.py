"""Trimming a trained model's vocabulary to the tokens that a corpus needs.

Text made of kept tokens is split as before. Other text in the corpus's scripts falls back to smaller pieces.
"""

import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from multicourse.errors import InputError
from multicourse.models.tokenization import HfTokenizer, tokenizer_description

SCRIPT_SHARE = 0.005  # of the corpus's letters, from which a script's unseen letters are kept too
MOST_SINGLETONS = 0.02  # of the corpus. By Good and Turing, new text has that share of tokens that the corpus lacks
SPECIAL_IDS = ("pad", "bos", "eos", "cls", "sep", "mask", "unk")


def tokens_to_keep(tokenizer: HfTokenizer, counts: np.ndarray, most: int) -> list[int]:
    """The ids, in order, of the special tokens, the pieces to fall back to, and the corpus's commonest tokens."""
    if (unseen := (counts == 1).sum() / counts.sum()) > MOST_SINGLETONS:
        raise InputError(
            f"The corpus is too small to trim the vocabulary by: about {unseen:.0%} of the tokens in new text would "
            f"be lost. Add text, or keep them all with --keep-tokens {len(tokenizer)}."
        )
    description, ids = tokenizer_description(tokenizer), tokenizer.get_vocab()
    kept = {token["id"] for token in description["added_tokens"]} | set(_smallest_pieces(description, ids, counts))
    if len(kept) > most:
        raise InputError(f"--keep-tokens {most} is too few. The corpus's scripts need {len(kept):,} to be spelled.")
    parents = defaultdict[int, list[int]](list)  # BPE reaches a token only through the ones that it is merged from
    for pair in description["model"].get("merges", ()):
        parents[ids[_merged(pair, description["model"])]] += [ids[piece] for piece in pair]

    def with_ancestors(token: int) -> set[int]:
        return set() if token in kept else {token}.union(*map(with_ancestors, parents[token]))

    for token in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist():
        if len(kept) + len(needed := with_ancestors(token)) <= most:
            kept |= needed
    return sorted(kept)


def trimmed_tokenizer(tokenizer: HfTokenizer, kept: Sequence[int]) -> HfTokenizer:
    from transformers import PreTrainedTokenizerFast

    description, new_id = tokenizer_description(tokenizer), {old: new for new, old in enumerate(kept)}
    model = description["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [entry for old, entry in enumerate(model["vocab"]) if old in new_id]
        model["unk_id"] = new_id.get(model["unk_id"])
    else:
        model["vocab"] = {piece: new_id[old] for piece, old in model["vocab"].items() if old in new_id}
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if {*pair, _merged(pair, model)} <= model["vocab"].keys()]
    for token in description["added_tokens"]:
        token["id"] = new_id[token["id"]]
    _renumber_templates(description["post_processor"] or {}, new_id)
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(description | {"padding": None, "truncation": None})),
        model_input_names=tokenizer.model_input_names,
        model_max_length=tokenizer.model_max_length,
        **tokenizer.special_tokens_map,
    )


def trim_model(model: Any, kept: Sequence[int]) -> None:
    """In place, and only far enough for its config and its weights to be copied."""
    config, table, output = model.config, model.get_input_embeddings(), model.get_output_embeddings()
    by_token = {table.weight, *(output.parameters() if output is not None else ())}
    body = set(model.base_model.parameters())
    by_token |= {each for each in model.parameters() if each not in body and each.shape == (config.vocab_size,)}
    for parameter in by_token:
        parameter.data = parameter.data[list(kept)]
    config.vocab_size = len(kept)
    for name in (f"{role}_token_id" for role in SPECIAL_IDS):
        if getattr(config, name, None) in kept:
            setattr(config, name, kept.index(getattr(config, name)))


def _merged(pair: Sequence[str], model: Mapping[str, Any]) -> str:
    return pair[0] + pair[1].removeprefix(model.get("continuing_subword_prefix") or "")


def _smallest_pieces(description: Mapping[str, Any], ids: Mapping[str, int], counts: np.ndarray) -> Iterator[int]:
    """Bytes, and each character that is ASCII, is in the corpus or belongs to one of its scripts."""
    prefix = description["model"].get("continuing_subword_prefix") or ""
    is_byte_level = "ByteLevel" in json.dumps(description["pre_tokenizer"])
    spelled = {index: piece.removeprefix(prefix) or piece for piece, index in ids.items()}
    characters, scripts = set[str](), Counter[str]()
    for index in np.flatnonzero(counts).tolist():
        characters.update(spelled[index])
        for letter in filter(str.isalpha, spelled[index]):
            scripts[_script(letter)] += int(counts[index])
    usual = {script for script, count in scripts.items() if count >= SCRIPT_SHARE * scripts.total()}
    for index, piece in spelled.items():
        if len(piece) == 1:
            if is_byte_level or piece.isascii() or piece in characters or _script(piece) in usual:
                yield index
        elif description["model"].get("byte_fallback") and piece.startswith("<0x"):
            yield index


def _script(character: str) -> str:
    return unicodedata.name(character, "").partition(" ")[0]


def _renumber_templates(processor: dict[str, Any], new_id: Mapping[int, int]) -> None:
    for inner in processor.get("processors", ()):
        _renumber_templates(inner, new_id)
    for token in processor.get("special_tokens", {}).values():
        token["ids"] = [new_id[old] for old in token["ids"]]
    for role in {"cls", "sep"} & processor.keys():
        processor[role][1] = new_id[processor[role][1]]
