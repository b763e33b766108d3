"""Loading tokenizers, telling them apart, and encoding users' text with them."""

import json
from collections.abc import Collection, Container, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import xxhash
from tokenizers import Tokenizer
from tokenizers.models import Unigram
from tokenizers.processors import TemplateProcessing

from multicourse.errors import InputError, first_line

if TYPE_CHECKING:  # transformers takes seconds to import, so it waits until it is needed
    from transformers import PreTrainedTokenizerBase as HfTokenizer
else:
    HfTokenizer = Any

USUAL_SPELLINGS = {
    "cls_token": ("[CLS]", "<s>", "<cls>", "<bos>"),
    "pad_token": ("[PAD]", "<pad>"),
    "sep_token": ("[SEP]", "</s>", "<sep>", "<eos>"),
    "unk_token": ("[UNK]", "<unk>"),
    "mask_token": ("[MASK]", "<mask>"),
}
ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"  # advised for unreadable text
REQUIRED_ROLES = ("cls_token", "sep_token", "pad_token", "mask_token")
STAND_INS = {"cls_token": "bos_token", "sep_token": "eos_token"}
RUN_SUBFOLDERS = ("encoder", "model", "blueprint")
VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
LEAST_CAPITALISED = 0.01  # of a cased vocabulary. An uncased one may have a few placeholders such as URL
UNTYPABLE = "\U0010ffff \U0010fffe"  # noncharacters around a space

_TEXT_ENCODERS = WeakKeyDictionary[HfTokenizer, Tokenizer]()  # a multilingual one takes seconds, and 250 MB


def load_tokenizer(name_or_path: str) -> HfTokenizer:
    """Load from a hub name, a model folder, a run folder, a prepared corpus, a tokenizer.json or a vocab.txt."""
    try:
        tokenizer = _load(name_or_path)
    except InputError:
        raise
    except Exception as error:  # the tokenizers library raises bare Exceptions
        if Path(name_or_path).expanduser().exists():
            raise InputError(f"Cannot load a tokenizer from {name_or_path}: {first_line(error)}") from error
        raise InputError(
            f"{name_or_path} is not a file or a folder, and the hub gave no such tokenizer: {first_line(error)}"
        ) from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"The tokenizer of {name_or_path} has no tokenizer.json form. Choose another.")
    # Given a config and no vocabulary, transformers builds a tokenizer out of the special tokens alone.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"{name_or_path} holds no tokenizer: its vocabulary is missing or empty.")
    for role, stand_in in STAND_INS.items():
        if getattr(tokenizer, role) is None and getattr(tokenizer, stand_in) is not None:
            setattr(tokenizer, role, getattr(tokenizer, stand_in))
    _require_roles(tokenizer.special_tokens_map, name_or_path)
    return tokenizer


def wrap_tokenizer(backend: Tokenizer, special_tokens: Mapping[str, str]) -> HfTokenizer:
    """Give a bare tokenizer BERT's templates, unless it has its own, and inputs that every encoder accepts."""
    from transformers import PreTrainedTokenizerFast

    if not backend.num_special_tokens_to_add(False):
        cls, sep = special_tokens["cls_token"], special_tokens["sep_token"]
        backend.post_processor = TemplateProcessing(
            single=f"{cls} $A {sep}",
            pair=f"{cls} $A {sep} $B:1 {sep}:1",
            special_tokens=[(token, backend.token_to_id(token)) for token in (cls, sep)],
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **special_tokens
    )


def text_encoder(tokenizer: HfTokenizer) -> Tokenizer:
    """A copy that never truncates or pads, and for which a literal "[MASK]" in the text is text."""
    if tokenizer not in _TEXT_ENCODERS:
        _TEXT_ENCODERS[tokenizer] = encoder_from_description(tokenizer_description(tokenizer))
    return _TEXT_ENCODERS[tokenizer]


def encoder_from_description(description: dict[str, Any]) -> Tokenizer:
    """`text_encoder`, from a `tokenizer_description`, which it uses up."""
    model = description["model"]
    # Unigram and some others match special pieces by themselves, so those get names that no text holds.
    special = {token["content"] for token in description["added_tokens"] if token["special"]}
    hidden = {piece: f"{UNTYPABLE}{piece}" for piece in special}
    for token in description["added_tokens"]:
        token["content"] = hidden.get(token["content"], token["content"])
    if model["type"] == "Unigram":
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {hidden.get(piece, piece): index for piece, index in model["vocab"].items()}
        model["unk_token"] = hidden.get(model["unk_token"], model["unk_token"])
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if special.isdisjoint([*pair, "".join(pair)])]
        model["dropout"] = None
    encoder = Tokenizer.from_str(json.dumps(description | {"truncation": None, "padding": None}))
    if model["type"] == "Unigram":  # the library's JSON parser rounds scores, which would break ties otherwise
        encoder.model = Unigram(list(map(tuple, model["vocab"])), model["unk_id"], model["byte_fallback"])
    encoder.encode_special_tokens = True
    return encoder


def tokenizer_fingerprint(tokenizer: HfTokenizer) -> str:
    """A digest of all that decides which ids a text gets, and of nothing else."""
    description = tokenizer_description(tokenizer)
    normalizer, pre_tokenizer = description["normalizer"], description["pre_tokenizer"] or {}
    if normalizer and normalizer["type"] == "BertNormalizer" and normalizer["strip_accents"] is None:
        normalizer["strip_accents"] = normalizer["lowercase"]
    decisive = {
        "normalizer": normalizer,
        "pre_tokenizer": {name: value for name, value in pre_tokenizer.items() if name != "trim_offsets"},
        "model": {name: value for name, value in description["model"].items() if value not in (None, "")},
        "added_tokens": [token for token in description["added_tokens"] if not token["special"]],
        "special_ids": [getattr(tokenizer, f"{role}_id") for role in REQUIRED_ROLES],
        "size": len(tokenizer),
    }
    if description["model"]["type"] == "Unigram":  # a score's last digit does not survive saving and loading
        decisive["model"]["vocab"] = [(piece, round(score, 6)) for piece, score in description["model"]["vocab"]]
    return xxhash.xxh3_128_hexdigest(json.dumps(decisive, sort_keys=True).encode())


def tokenizer_description(tokenizer: HfTokenizer) -> dict[str, Any]:
    """The content of the tokenizer.json, with every special token marked as one."""
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    special = set(tokenizer.all_special_tokens)
    for token in description["added_tokens"]:
        token["special"] |= token["content"] in special
    return description


def _load(name_or_path: str) -> HfTokenizer:
    path = Path(name_or_path).expanduser()
    if path.is_file():
        return _load_file(path)
    if path.is_dir():
        return _load_folder(path)
    if path.is_absolute() or name_or_path.startswith(".") or path.suffix in (".json", ".txt") or len(path.parts) > 2:
        raise InputError(f"Cannot load a tokenizer from {name_or_path}: no such file or folder.")
    return _load_with_transformers(name_or_path)


def _load_folder(root: Path) -> HfTokenizer:
    for folder in (root, *(root / name for name in RUN_SUBFOLDERS)):
        files = [file for pattern in VOCABULARY_FILES for file in sorted(folder.glob(pattern))]
        if files:
            described = (folder / "tokenizer_config.json").is_file() or (folder / "config.json").is_file()
            return _load_with_transformers(str(folder)) if described else _load_file(files[0])
    raise InputError(f"{root} holds no tokenizer: it has no tokenizer.json or vocab.txt.")


def _load_file(path: Path) -> HfTokenizer:
    if path.name in VOCABULARY_FILES and (path.parent / "tokenizer_config.json").is_file():
        return _load_with_transformers(str(path.parent))
    if path.suffix.lower() == ".json":
        backend = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        marked = {token.content for token in backend.get_added_tokens_decoder().values()}
        return wrap_tokenizer(backend, _special_tokens_in(marked or backend.get_vocab(), path))

    from transformers import BertTokenizer

    pieces = path.read_text(encoding="utf-8-sig").rstrip("\n").split("\n")
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    special_tokens = _special_tokens_in(vocabulary, path)
    return BertTokenizer(vocab=vocabulary, do_lower_case=not _is_cased(pieces), **special_tokens)


def _load_with_transformers(name_or_folder: str) -> HfTokenizer:
    import transformers

    declared, config = (_json_file(name_or_folder, name) for name in ("tokenizer_config.json", "config.json"))
    # AutoTokenizer imports torch, which costs seconds, and has nothing to decide for the tokenizers we train.
    if declared.get("tokenizer_class") == "TokenizersBackend" and not config:
        return transformers.PreTrainedTokenizerFast.from_pretrained(name_or_folder)
    names_its_class = "tokenizer_class" in declared or "model_type" in config
    is_old_bert = not names_its_class and optional_file(name_or_folder, "vocab.txt")
    loader = transformers.BertTokenizer if is_old_bert else transformers.AutoTokenizer
    tokenizer = loader.from_pretrained(name_or_folder, trust_remote_code=False)
    # BERT's tokenizer lower-cases unless it is told not to, and models such as SciBERT do not tell it.
    lower_cases_unasked = getattr(tokenizer, "do_lower_case", False) and "do_lower_case" not in declared
    if lower_cases_unasked and _is_cased(tokenizer.get_vocab()):
        return loader.from_pretrained(name_or_folder, trust_remote_code=False, do_lower_case=False)
    return tokenizer


def _is_cased(pieces: Collection[str]) -> bool:
    return sum(piece.isalpha() and piece != piece.lower() for piece in pieces) > LEAST_CAPITALISED * len(pieces)


def optional_file(name_or_folder: str, name: str) -> str | None:
    """A file of a local folder, or fetched from the hub."""
    from transformers.utils import cached_file

    return cached_file(
        name_or_folder, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )


def _json_file(name_or_folder: str, name: str) -> dict[str, Any]:
    return json.loads(Path(file).read_bytes()) if (file := optional_file(name_or_folder, name)) else {}


def _special_tokens_in(vocabulary: Container[str], path: Path) -> dict[str, str]:
    found = {role: name for role, names in USUAL_SPELLINGS.items() for name in reversed(names) if name in vocabulary}
    _require_roles(found, str(path))
    return found


def _require_roles(special_tokens: Mapping[str, str], origin: str) -> None:
    missing = [role.removesuffix("_token") for role in REQUIRED_ROLES if not special_tokens.get(role)]
    if missing:
        raise InputError(
            f"The tokenizer of {origin} has no {' or '.join(missing)} token. Choose a BERT-like encoder's tokenizer."
        )
