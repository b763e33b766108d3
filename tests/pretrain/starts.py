"""Trained models to continue, and labelled files to check them on."""

import csv

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM

from multicourse.models.tokenization import load_tokenizer
from tests.support import stories

BODIES = {
    "bert": {},
    "roberta": {},
    "xlm-roberta": {},
    "camembert": {},
    "distilbert": {"hidden_dim": 32},
    "electra": {"embedding_size": 8},
    "mpnet": {},
    "deberta-v2": {  # as in DeBERTa-v3
        "relative_attention": True,
        "position_buckets": 8,
        "position_biased_input": False,
        "pos_att_type": ["p2c", "c2p"],
        "share_att_key": True,
        "norm_rel_ebd": "layer_norm",
    },
    "modernbert": {"local_attention": 6, "cls_token_id": 0, "sep_token_id": 2},
}


@pytest.fixture
def saved(corpus, tmp_path):
    """Saves a random model with the corpus's tokenizer, and returns its folder."""

    def save(architecture="bert", auto_class=AutoModelForMaskedLM, *, name="start", tokenizer=None, **changes):
        tokenizer = tokenizer or load_tokenizer(str(corpus))
        shape = {"num_hidden_layers": 3, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
        shape |= {"vocab_size": len(tokenizer), "max_position_embeddings": 40, "initializer_range": 0.3}
        shape |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
        torch.manual_seed(len(name))
        model = auto_class.from_config(AutoConfig.for_model(architecture, **shape | BODIES[architecture] | changes))
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
        return tmp_path / name

    return save


def weights_of(folder, auto_class=AutoModel):
    return {
        name: value for name, value in auto_class.from_pretrained(folder).named_parameters() if "pooler" not in name
    }


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


def write_labelled(path, count=60):
    """Sentences, with whether they speak of the rain or of dawn."""
    texts = list(dict.fromkeys(story.split(". ")[0] for story in stories(count, seed=5)))
    rows = [(text, next((word for word in ("rain", "dawn") if word in text), "other")) for text in texts]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return rows


@torch.no_grad()
def stock_states(folder, texts):
    """For each text alone, the states of stock transformers."""
    model, tokenizer = AutoModel.from_pretrained(folder), load_tokenizer(str(folder))
    return [model(tokenizer(text, return_tensors="pt").input_ids).last_hidden_state[0] for text in texts]
