"""A toy sentence encoder, laid out as sentence-transformers 6 saves one."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from tests.finetune.toys import write_encoder

PROMPTS = {"query": "where ? ", "document": "the table , "}


def write_sentence_encoder(folder, modes=("cls",), include_prompt=True, projection_seed=0):
    """It projects to 8 numbers, scales them to length 1, and cuts texts at 16 tokens."""
    AutoTokenizer.from_pretrained(write_encoder(folder), model_max_length=16).save_pretrained(folder)
    parts = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    dense = {"in_features": 32 * len(modes), "out_features": 8}
    files = {
        "modules.json": [{"path": path, "type": f"sentence_transformers.x.{kind}"} for kind, path in parts.items()],
        "config_sentence_transformers.json": {"prompts": PROMPTS, "default_prompt_name": "query"},
        "1_Pooling/config.json": {"pooling_mode": modes, "include_prompt": include_prompt},
        "2_Dense/config.json": dense | {"activation_function": "torch.nn.modules.activation.Tanh"},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    torch.manual_seed(projection_seed)
    weights = {f"linear.{name}": value for name, value in torch.nn.Linear(**dense).state_dict().items()}
    save_file(weights, folder / "2_Dense/model.safetensors")
    return folder
