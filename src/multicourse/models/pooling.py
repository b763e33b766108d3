"""The files that make an encoder a sentence encoder: sentence-transformers' pooling, projection and normalisation."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from multicourse.errors import InputError, first_line
from multicourse.models.folder import WEIGHTS_NAMES, locate, model_file

MODULES, READING, PROMPTS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
USUAL_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}  # these have no weights


@dataclass(frozen=True)
class Pooling:
    """A model's own files are copied as they are, so that what we do not interpret survives too."""

    files: Mapping[str, bytes]  # by their paths in the model's folder
    reads_first_token: bool = False  # and not the mean of the states, or the like

    @staticmethod
    def read(location: str) -> "Pooling | None":
        """That of a hub name, a model folder or a run. None unless it is a sentence encoder."""
        model = locate(location)
        if not (listing := model_file(model, MODULES)):
            return None
        try:
            kinds = {module["path"]: module["type"].rpartition(".")[2] for module in json.loads(listing.read_bytes())}
            if strays := [path for path in kinds if not re.fullmatch(r"[\w-]*", path)]:
                raise ValueError(f"{strays[0]} is not a folder beside it")
            names = [MODULES, READING, PROMPTS, *(f"{path}/config.json" for path in kinds if path)]
            with_weights = [path for path, kind in kinds.items() if path and kind not in USUAL_MODULES]
            names += [f"{path}/{name}" for path in with_weights for name in WEIGHTS_NAMES]
            files = {name: file.read_bytes() for name in names if (file := model_file(model, name))}
            configs = [json.loads(files[f"{path}/config.json"]) for path, kind in kinds.items() if kind == "Pooling"]
            return Pooling(files, any(map(_reads_first_token, configs)))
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


def _reads_first_token(config: Mapping[str, Any]) -> bool:
    """The library has spelled it in two ways."""
    return bool(config.get("pooling_mode_cls_token")) or config.get("pooling_mode") in ("cls", ["cls"])
