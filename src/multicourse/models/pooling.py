"""The files that make an encoder a sentence encoder: sentence-transformers' pooling, projection, prompts and limit."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from multicourse.errors import InputError, first_line
from multicourse.models.folder import WEIGHTS_NAMES, locate, model_file

MODULES, READING, PROMPTS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
USUAL_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}  # these have no weights
WEIGHTS, PICKLED_WEIGHTS = WEIGHTS_NAMES
# Before its version 6, the library had a switch for each mode, and joined their vectors in this order.
MODE_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class Module(NamedTuple):
    kind: str  # the name of the library's class
    config: dict[str, Any]
    weights: bytes | None  # as safetensors


@dataclass(frozen=True)
class Pooling:
    """A model's own files are copied as they are, so that what we do not interpret survives too."""

    files: Mapping[str, bytes]  # by their paths in the model's folder

    @staticmethod
    def read(location: str) -> "Pooling | None":
        """The modules of a hub name, a model folder or a run, if they pool. Those of a cross-encoder do not."""
        found = Pooling.read_any(location)
        return found if found and found.pools else None

    @staticmethod
    def read_any(location: str) -> "Pooling | None":
        """The modules of any model that sentence-transformers saved."""
        model = locate(location)
        if not (listing := model_file(model, MODULES)):
            return None
        try:
            kinds = _kinds(listing.read_bytes())
            if strays := [path for path in kinds if not re.fullmatch(r"[\w-]*", path)]:
                raise ValueError(f"{strays[0]} is not a folder beside it")
            names = [MODULES, READING, PROMPTS, *(f"{path}/config.json" for path in kinds if path)]
            files = {name: file.read_bytes() for name in names if (file := model_file(model, name))}
            for path in (path for path, kind in kinds.items() if path and kind not in USUAL_MODULES):
                if weights := _module_weights(model, path):
                    files[f"{path}/{WEIGHTS}"] = weights
            found = Pooling(files)
            found.meaning()  # which reads every file
            return found
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"The {MODULES} of {location}, or a file that it names, is damaged or missing ({first_line(error)}). "
                "Copy the model again."
            ) from error

    @staticmethod
    def mean(width: int, longest: int) -> "Pooling":
        """The mean of the states, scaled to length 1, of texts that are cut at `longest` tokens."""
        modules = [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (kind, path) in enumerate(USUAL_MODULES.items())
        ]
        contents = {
            MODULES: modules,
            READING: {"max_seq_length": longest, "do_lower_case": False},
            "1_Pooling/config.json": {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True},
        }
        return Pooling({name: f"{json.dumps(content, indent=2)}\n".encode() for name, content in contents.items()})

    def write(self, folder: Path) -> None:
        """Into a model's folder that is still being made, as under `new_folder`."""
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    @property
    def modules(self) -> list[Module]:
        """Those after the encoder, in order."""
        return [
            Module(kind, self._json(f"{path}/config.json"), self.files.get(f"{path}/{WEIGHTS}"))
            for path, kind in _kinds(self.files[MODULES]).items()
            if path
        ]

    @property
    def pools(self) -> bool:
        is_sentence_model = self._json(PROMPTS).get("model_type", "SentenceTransformer") == "SentenceTransformer"
        return is_sentence_model and any(module.kind == "Pooling" for module in self.modules)

    @property
    def modes(self) -> list[str]:
        named = self._pooling_config.get("pooling_mode")
        switched = [mode for mode, switch in MODE_SWITCHES.items() if self._pooling_config.get(switch)]
        return [named] if isinstance(named, str) else named or switched or ["mean"]

    @property
    def pools_prompt(self) -> bool:
        return self._pooling_config.get("include_prompt", True)

    @property
    def prompts(self) -> dict[str, str]:
        return {name: text or "" for name, text in (self._json(PROMPTS).get("prompts") or {}).items()}

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self._json(PROMPTS).get("default_prompt_name") or "", "")

    @property
    def limit(self) -> int | None:
        """In tokens. Since its version 6, the library keeps it in the tokenizer alone."""
        return self._json(READING).get("max_seq_length")

    @property
    def lower_cases(self) -> bool:
        return bool(self._json(READING).get("do_lower_case"))

    @property
    def kept_width(self) -> int | None:
        """How many of a vector's numbers are kept, if not all."""
        return self._json(PROMPTS).get("truncate_dim")

    def meaning(self) -> dict[str, Any]:
        """All but the weights and the limit that decides a vector, whichever version of the library wrote it."""
        layers = [
            (kind, [config.get(key) or None for key in ("out_features", "activation_function", "use_residual")])
            for kind, config, _ in self.modules
        ]
        pooling = (self.modes, self.pools_prompt, self.lower_cases, self.kept_width)
        prompts = {name: text for name, text in self.prompts.items() if text}
        return {"modules": layers, "pooling": pooling, "prompts": (prompts, self.default_prompt)}

    @property
    def _pooling_config(self) -> dict[str, Any]:
        paths = [path for path, kind in _kinds(self.files[MODULES]).items() if kind == "Pooling"]
        return json.loads(self.files[f"{paths[0]}/config.json"]) if paths else {}

    def _json(self, name: str) -> dict[str, Any]:
        return json.loads(self.files.get(name, b"{}"))


def _kinds(listing: bytes) -> dict[str, str]:
    return {module["path"]: module["type"].rpartition(".")[2] for module in json.loads(listing)}


def _module_weights(model: str, path: str) -> bytes | None:
    """As safetensors, since we pass no pickle on."""
    if file := model_file(model, f"{path}/{WEIGHTS}"):
        return file.read_bytes()
    if not (file := model_file(model, f"{path}/{PICKLED_WEIGHTS}")):
        return None
    from safetensors.torch import save

    from multicourse.models.loading import read_weights

    return save({name: tensor.contiguous() for name, tensor in read_weights(file).items()}, {"format": "pt"})
