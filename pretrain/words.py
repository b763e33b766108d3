"""What the courses need to know about a tokenizer: its special tokens, and which tokens start a word."""

from typing import Any

import torch

from multicourse.courses.sequences import Vocabulary

SPACE_MARKS = ("\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}", "\N{LOWER ONE EIGHTH BLOCK}")  # byte-level, SentencePiece
BYTE_LEVEL_NEWLINE = "\N{LATIN CAPITAL LETTER C WITH DOT ABOVE}"


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    pieces = tokenizer.get_vocab()
    size = max(pieces.values()) + 1
    is_special, starts_word = torch.zeros(size, dtype=torch.bool), torch.zeros(size, dtype=torch.bool)
    marked = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    is_special[[*tokenizer.all_special_ids, *marked]] = True

    if prefix := getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None):  # WordPiece's ##
        starts = [index for piece, index in pieces.items() if not piece.startswith(prefix)]
    else:
        marks = (*SPACE_MARKS, BYTE_LEVEL_NEWLINE)
        starts = [index for piece, index in pieces.items() if piece.startswith(marks) or _is_punctuation(piece)]
    starts_word[starts] = True
    ids = tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id, tokenizer.mask_token_id
    return Vocabulary(*ids, is_special, starts_word)


def _is_punctuation(piece: str) -> bool:
    return piece.isascii() and not any(character.isalnum() for character in piece)
