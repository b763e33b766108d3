import functools
import unicodedata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel, AutoTokenizer

from multicourse.errors import InputError
from multicourse.models.tokenization import load_tokenizer, text_encoder, tokenizer_fingerprint
from multicourse.pretrain.corpus.plaintext import keeps_tokens, pieces
from multicourse.pretrain.corpus.settings import CorpusSettings
from multicourse.pretrain.corpus.tokenizing import count_text
from multicourse.pretrain.corpus.vocabulary import PIECE_OVERHEAD, bottom_k_sample, train_tokenizer
from tests.pretrain.corpus.prose import WORDS, sentences

MARKED = ["Über", "café", "किताब", "がぎぐ", "한국어", "น้ำ"]
SAMPLE = sentences(300) + [" ".join(MARKED), "[MASK] [SEP] <s>"] * 20
each_kind = pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])


@functools.cache
def trained(kind, **options):
    return train_tokenizer(SAMPLE, CorpusSettings(tokenizer_kind=kind, vocab_size=400, **options))


def round_trip(tokenizer, text):
    return tokenizer.decode(tokenizer(text).input_ids, skip_special_tokens=True)


@each_kind
def test_marks_and_case_are_kept_or_dropped_as_asked(kind):
    for word in MARKED:
        assert round_trip(trained(kind), unicodedata.normalize("NFD", word)) == word.lower()
        assert round_trip(trained(kind, cased=True), word) == word
    assert round_trip(trained(kind, strip_accents=True), "Über café 한국어") == "uber cafe 한국어"


@each_kind
@pytest.mark.parametrize("architecture", ["electra", "modernbert", "mpnet"])
def test_stock_transformers_loads_it_beside_any_encoder(tmp_path, kind, architecture):
    tokenizer = trained(kind)
    ids = {"pad_token_id": 1, "bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = AutoConfig.for_model(architecture, vocab_size=len(tokenizer), **ids, **shape)
    config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    stock, text = AutoTokenizer.from_pretrained(tmp_path), " ".join(MARKED)
    bare = text_encoder(tokenizer).encode(text, add_special_tokens=False).ids
    assert stock(text).input_ids == [0, *bare, 2]
    assert stock(text, text).input_ids == [0, *bare, 2, *bare, 2]
    assert (stock.pad_token_id, stock.unk_token_id, stock.mask_token_id) == (1, 3, 4)
    assert tokenizer_fingerprint(load_tokenizer(str(tmp_path))) == tokenizer_fingerprint(tokenizer)
    inputs = stock([text, "a"], ["b", "c"], padding=True, return_tensors="pt")
    assert torch.isfinite(AutoModel.from_config(config)(**inputs).last_hidden_state).all()


@each_kind
def test_training_twice_gives_the_same_tokenizer(kind):
    assert tokenizer_fingerprint(trained.__wrapped__(kind)) == tokenizer_fingerprint(trained(kind))


@each_kind
def test_special_tokens_in_the_text_stay_text(kind):
    ids = text_encoder(trained(kind, cased=True)).encode("[MASK] [SEP] <s>", add_special_tokens=False).ids
    assert min(ids) > 4


@pytest.mark.parametrize("kind", ["wordpiece", "unigram"])
def test_a_large_alphabet_does_not_overflow_the_vocabulary(kind):
    sample = ["".join(chr(0x4E00 + index * step % 900) for index in range(40)) for step in range(1, 200)]
    assert len(train_tokenizer(sample, CorpusSettings(tokenizer_kind=kind, vocab_size=100))) <= 100


def test_bpe_needs_room_for_every_byte():
    with pytest.raises(InputError, match="needs at least 261"):
        train_tokenizer(SAMPLE, CorpusSettings(tokenizer_kind="bpe", vocab_size=100))


@each_kind
@given(parts=st.lists(st.sampled_from([*WORDS, *MARKED, *["  ", "\n", ", ", ". "], *" " * 20]), min_size=100))
def test_cutting_a_document_changes_no_token(kind, parts):
    encoder = text_encoder(trained(kind))
    cut = list(pieces([*parts, None], 24, keeps_tokens(encoder)))
    whole = "".join(parts).strip()
    assert "".join(piece.text for piece in cut) == whole
    if max(map(len, whole.split()), default=0) < 100:
        ids = [index for piece in cut for index in encoder.encode(piece.text, add_special_tokens=False).ids]
        assert ids == encoder.encode(whole, add_special_tokens=False).ids


def test_one_endless_word_is_cut_all_the_same():
    cut = list(pieces(["x" * 1000] * 50 + [None], 100, lambda left, right: False))
    assert sum(len(piece.text) for piece in cut) == 50_000
    assert max(len(piece.text) for piece in cut) <= 800
    assert [piece.ends_document for piece in cut] == [False] * (len(cut) - 1) + [True]


def test_the_sample_is_bounded_spread_and_blind_to_order():
    texts = [f"{index:05}" for index in range(10_000)]
    sample = bottom_k_sample(texts, 500 * (5 + PIECE_OVERHEAD))
    assert len(sample) == 500
    assert 200 < sum(text < "05000" for text in sample) < 300
    assert bottom_k_sample(texts[::-1] * 2, 500 * (5 + PIECE_OVERHEAD)) == sample


def test_words_are_counted_in_scripts_with_and_without_spaces():
    assert count_text(" one  two\nthree, naïve किताब ") == (5, 22)
    assert count_text("我们喜欢音乐") == (3, 6)


SCRIPTS = {
    "thai": "วันนี้ฝนตกหนักที่ตลาดน้ำ" * 6,
    "japanese": "今日は市場でみかんを買いました。",
    "korean": "오늘 시장에서 귤을 샀습니다.",
    "arabic": "اشتريتُ البرتقال من السوق اليوم",
    "hindi": "आज मैंने बाज़ार से संतरे ख़रीदे र्\u200dया",
    "turkish": "bugün çarşıdan ılık süt aldım",
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_by_default_no_text_of_another_script_is_lost(tmp_path, script):
    train_tokenizer([SCRIPTS[script]] * 3, CorpusSettings()).save_pretrained(tmp_path)
    stock, text = AutoTokenizer.from_pretrained(tmp_path), unicodedata.normalize("NFC", " 🚲".join(SCRIPTS.values()))
    assert round_trip(stock, text) == text
    assert stock(text).input_ids[1:-1] == text_encoder(stock).encode(text, add_special_tokens=False).ids


def test_english_gets_wordpiece():
    default = train_tokenizer(SAMPLE, CorpusSettings(vocab_size=400))
    assert tokenizer_fingerprint(default) == tokenizer_fingerprint(trained("wordpiece"))


@each_kind
def test_turkish_capitals_are_lowered_by_turkish_rules(kind):
    turkish = train_tokenizer([SCRIPTS["turkish"], "iki"], CorpusSettings(tokenizer_kind=kind))
    assert round_trip(turkish, unicodedata.normalize("NFD", "İKİ ILIK")) == "iki ılık"
    assert round_trip(trained(kind), "I") == "i"
