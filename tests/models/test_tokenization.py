import json
import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, BertConfig, PreTrainedTokenizerFast

from multicourse.errors import InputError
from multicourse.models.tokenization import load_tokenizer, text_encoder, tokenizer_fingerprint
from tests.support import hub_model

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[", "]", "mask", "sep", "the", "cat", "##s"]
PUBLIC = ["google/bert_uncased_L-2_H-128_A-2", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]


def write_vocabulary(folder, pieces=PIECES):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(pieces) + "\n")
    return str(folder / "vocab.txt")


def unigram(**roles):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    scores = [(piece, 0.0) for piece in pieces] + [(letter, -5.0) for letter in "▁<>/smakunpd"]
    backend = Tokenizer(models.Unigram(scores, unk_id=3))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", **roles)


def test_every_place_that_holds_a_tokenizer_gives_the_same_one(tmp_path):
    first = load_tokenizer(write_vocabulary(tmp_path / "bare"))
    write_vocabulary(tmp_path / "model")
    BertConfig().save_pretrained(tmp_path / "model")
    for folder in ("saved", "running/blueprint", "finished/encoder"):
        first.save_pretrained(tmp_path / folder)
    shutil.copy(tmp_path / "saved/tokenizer.json", tmp_path / "lone.json")
    for place in ("bare", "model", "saved", "saved/tokenizer.json", "lone.json", "running", "finished"):
        tokenizer = load_tokenizer(str(tmp_path / place))
        assert tokenizer("The cats", "dog").input_ids == [2, 9, 10, 11, 3, 1, 3], place
        assert tokenizer_fingerprint(tokenizer) == tokenizer_fingerprint(first), place


def test_a_vocabulary_with_capitals_is_cased(tmp_path):
    assert load_tokenizer(write_vocabulary(tmp_path, [*PIECES, "The"])).tokenize("The the") == ["The", "the"]


def test_bos_and_eos_stand_for_cls_and_sep(tmp_path):
    unigram(bos_token="<s>", eos_token="</s>", pad_token="<pad>", mask_token="<mask>").save_pretrained(tmp_path)
    tokenizer = load_tokenizer(str(tmp_path))
    assert (tokenizer.cls_token_id, tokenizer.sep_token_id) == (0, 2)
    tokenizer.save_pretrained(tmp_path / "again")
    assert AutoTokenizer.from_pretrained(tmp_path / "again").sep_token_id == 2


def test_what_is_not_a_usable_tokenizer_is_explained(tmp_path):
    BertConfig().save_pretrained(tmp_path / "config_only")
    write_vocabulary(tmp_path / "no_mask", [piece for piece in PIECES if piece != "[MASK]"])
    unigram(bos_token="<s>", eos_token="</s>").save_pretrained(tmp_path / "decoder")
    (tmp_path / "broken.json").write_text("{")
    messages = {
        "config_only": "holds no tokenizer",
        "no_mask": "has no mask token",
        "decoder": "has no pad or mask token",
        "broken.json": "Cannot load a tokenizer",
        "absent": "no such file",
    }
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            load_tokenizer(str(tmp_path / name))


def test_a_folder_s_own_code_is_never_run(tmp_path):
    write_vocabulary(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: ...")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError):
        load_tokenizer(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_the_fingerprint_follows_the_ids_and_nothing_else(tmp_path):
    tokenizer = load_tokenizer(write_vocabulary(tmp_path / "a"))
    original = tokenizer_fingerprint(tokenizer)
    tokenizer.model_max_length = 4
    tokenizer("the cats", truncation=True, padding="max_length")
    assert tokenizer_fingerprint(tokenizer) == original

    reordered = load_tokenizer(write_vocabulary(tmp_path / "b", [*PIECES[:-2], "##s", "cat"]))
    cased, extended = (load_tokenizer(str(tmp_path / "a")) for _ in range(2))
    cased.backend_tokenizer.normalizer.lowercase = False
    extended.add_tokens(["dog"])
    assert len({original, *map(tokenizer_fingerprint, (reordered, cased, extended))}) == 4


def test_special_tokens_in_text_stay_text(tmp_path):
    tokenizer = load_tokenizer(write_vocabulary(tmp_path))
    tokenizer.add_tokens(["dog"])
    tokenizer("the", truncation=True, max_length=3)
    encoding = text_encoder(tokenizer).encode("[MASK] dog x [SEP]", add_special_tokens=False)
    assert encoding.ids == [5, 7, 6, 12, 1, 5, 8, 6]
    assert encoding.offsets[1] == (1, 5)
    assert tokenizer.tokenize("[MASK]") == ["[MASK]"]


def test_unigram_does_not_match_special_pieces_by_itself():
    tokenizer = unigram(cls_token="<s>", sep_token="</s>", pad_token="<pad>", mask_token="<mask>")
    ids = text_encoder(tokenizer).encode("<s><mask><unk>é", add_special_tokens=False).ids
    assert tokenizer.convert_ids_to_tokens(ids) == [*"▁<s><mask><unk>", "<unk>"]


@pytest.mark.parametrize("name", PUBLIC)
def test_public_tokenizers(tmp_path, name):
    stock = AutoTokenizer.from_pretrained(hub_model(name))
    tokenizer, text = load_tokenizer(name), "Naïve cafés cost 1,000,000 €.\n\nनमस्ते 世界"
    encoder = text_encoder(tokenizer)
    assert encoder.encode(text).ids == stock(text).input_ids
    literal = encoder.encode(" ".join(stock.all_special_tokens), add_special_tokens=False)
    assert set(literal.ids).isdisjoint(stock.all_special_ids)
    tokenizer.save_pretrained(tmp_path)
    assert tokenizer_fingerprint(load_tokenizer(str(tmp_path))) == tokenizer_fingerprint(tokenizer)
