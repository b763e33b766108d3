"""Training a WordPiece, BPE or Unigram tokenizer, on a bounded sample of the corpus."""

import heapq
import json
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from string import ascii_letters
from typing import Any

import numpy as np
import xxhash
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from multicourse.console import progress_bar, say
from multicourse.errors import InputError
from multicourse.models.tokenization import USUAL_SPELLINGS, HfTokenizer, wrap_tokenizer
from multicourse.pretrain.corpus.plaintext import pieces
from multicourse.pretrain.corpus.readers import Reader, no_text_error
from multicourse.pretrain.corpus.settings import CorpusSettings
from multicourse.pretrain.corpus.sources import DataSet, RawSource, size_of
from multicourse.pretrain.corpus.store import ReadingTally

# In the order of their ids. [PAD] is 1 because MPNet's embeddings take that for granted.
SPECIAL_TOKENS = {role: spellings[0] for role, spellings in USUAL_SPELLINGS.items()}
SPECIALS = list(SPECIAL_TOKENS.values())
UNKNOWN = SPECIAL_TOKENS["unk_token"]
CONTINUATION = "##"
ALPHABET_COVERAGE = 0.9999  # of the sample's characters; rarer ones get a token only while there is room to spare
SPARE_ROOM = 1 / 16  # of the vocabulary
UNUSED_CHARACTER_STEP = 1e-4  # between the scores that Unigram's trainer gives characters it had pruned

LEAST_ASCII = 0.95  # of the letters, for a text to count as written in a to z. Norwegian has 98%, and Turkish 89%
LEAST_DOTLESS = 0.15  # Turkish and Azeri have about one dotless i for two dotted ones
DOTLESS_I, DOTTED_CAPITAL_I = "\u0131", "\u0130"
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]

SAMPLE_CHARACTERS = {"wordpiece": 24_000_000, "bpe": 24_000_000, "unigram": 8_000_000}  # Unigram needs the most memory
UNIGRAM_CHARACTERS_PER_ENTRY = 250
# Text without spaces gives the trainer a million candidates, which its defaults take minutes to prune.
QUICK_UNIGRAM = {"max_piece_length": 10, "shrinking_factor": 0.5}
PIECE_LENGTH = 1024
PIECE_OVERHEAD = 32  # charged for each piece of the sample, which bounds memory when documents are a word long
CHARACTERS_PER_TOKEN = 5  # roughly

Normalizers = list[normalizers.Normalizer]


def train_tokenizer(sample: Sequence[str], settings: CorpusSettings) -> HfTokenizer:
    """WordPiece drops a whole word for one rare letter, or for its length, so other scripts get Unigram."""
    characters = _count_characters(sample)
    letters = sum(count for character, count in characters.items() if character.isalpha())
    is_ascii = sum(characters[letter] for letter in ascii_letters) >= LEAST_ASCII * letters
    kind = settings.tokenizer_kind or ("wordpiece" if is_ascii else "unigram")
    budget = SAMPLE_CHARACTERS[kind]
    if kind == "unigram" and not is_ascii:  # its time grows with the distinct words, which unspaced text is full of
        budget = min(budget, UNIGRAM_CHARACTERS_PER_ENTRY * max(settings.vocab_size, 4096))
    if sum(map(len, sample)) > budget:
        sample = bottom_k_sample(sample, budget)
    say(f"Training a {kind} tokenizer on {sum(map(len, sample)):,} characters.")
    steps = _normalizers(settings, has_dotless_i=characters[DOTLESS_I] > LEAST_DOTLESS * characters["i"])
    if kind == "wordpiece":
        backend = _train_wordpiece(sample, characters, steps, settings.vocab_size)
    elif kind == "bpe":
        backend = _train_bpe(sample, steps, settings.vocab_size)
    else:
        has_bytes = not is_ascii and settings.vocab_size >= 2 * len(BYTE_TOKENS)
        backend = _train_unigram(
            sample,
            characters,
            steps,
            settings.vocab_size - has_bytes * len(BYTE_TOKENS),
            {} if is_ascii else QUICK_UNIGRAM,
        )
        backend = _with_byte_fallback(backend) if has_bytes else backend
    return wrap_tokenizer(backend, SPECIAL_TOKENS)


def numbered_tokenizer(size: int) -> HfTokenizer:
    """For checks and benchmarks, which draw their ids at random and read no text."""
    words = [*SPECIALS, *map(str, range(size - len(SPECIALS)))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, UNKNOWN))
    return wrap_tokenizer(backend, SPECIAL_TOKENS)


def _train_wordpiece(sample: Sequence[str], characters: Counter[str], steps: Normalizers, vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece(unk_token=UNKNOWN))
    tidy = normalizers.BertNormalizer(lowercase=False, strip_accents=False)
    tokenizer.normalizer = normalizers.Sequence([*steps, tidy])
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    alphabet = _alphabet(_count_normalized(characters, tokenizer), tokenizer, vocab_size)
    # The trainer numbers "##x" pieces in hash order and breaks ties by number. Naming them first makes it repeatable.
    continuations = [CONTINUATION + letter for letter in alphabet if _continues_words(letter, tokenizer)]
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIALS + continuations,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    return _train(tokenizer, trainer, sample)


def _train_bpe(sample: Sequence[str], steps: Normalizers, vocab_size: int) -> Tokenizer:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if vocab_size < (least := len(alphabet) + len(SPECIALS)):
        raise InputError(f"--vocab-size {vocab_size} is too small: BPE needs at least {least}.")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace("\N{NO-BREAK SPACE}", " ")])
    # GPT-2's pattern, but a combining mark stays in its word.
    words = Regex(r" ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(words, "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    return _train(tokenizer, trainer, sample)


def _train_unigram(
    sample: Sequence[str], characters: Counter[str], steps: Normalizers, vocab_size: int, options: Mapping[str, Any]
) -> Tokenizer:
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer = normalizers.Sequence(steps)
    words = Regex(r"▁?[\p{L}\p{M}]+|▁?\p{N}+|▁?[^▁\p{L}\p{M}\p{N}]+")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(), pre_tokenizers.Split(words, "isolated")]
    )
    tokenizer.decoder = decoders.Metaspace()
    # The trainer gives every character a token, so it must not see those that there is no room for.
    characters = _count_normalized(characters, tokenizer)
    rare = characters.keys() - set(_alphabet(characters, tokenizer, vocab_size * 9 // 10))
    sample = [tokenizer.normalizer.normalize_str(text) for text in sample] if rare else sample
    blanks = dict.fromkeys(map(ord, rare), " ")
    trainer = trainers.UnigramTrainer(
        vocab_size=vocab_size, special_tokens=SPECIALS, unk_token=UNKNOWN, show_progress=False, **options
    )
    return _train(tokenizer, trainer, [text.translate(blanks) for text in sample] if rare else sample)


def _with_byte_fallback(tokenizer: Tokenizer) -> Tokenizer:
    """A character without a token is then spelled in bytes, so no text is unknown."""
    description = json.loads(tokenizer.to_str())
    description["model"]["vocab"] += [(token, 0.0) for token in BYTE_TOKENS]
    description["model"]["byte_fallback"] = True
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    return tokenizer


def _train(tokenizer: Tokenizer, trainer: trainers.Trainer, sample: Sequence[str]) -> Tokenizer:
    tokenizer.train_from_iterator(sample, trainer)
    description = json.loads(tokenizer.to_str())
    description["added_tokens"] = [token for token in description["added_tokens"] if token["content"] in SPECIALS]
    if description["model"]["type"] == "Unigram":
        vocab = description["model"]["vocab"]
        vocab[len(SPECIALS) :] = _in_stable_order(vocab[len(SPECIALS) :])
    return Tokenizer.from_str(json.dumps(description))


def _in_stable_order(vocab: list[tuple[str, float]]) -> list[tuple[str, float]]:
    """Undo what Unigram's trainer leaves to hash order: the last digits, and the ranking of unused characters."""
    floor = min((score for _, score in vocab), default=0.0)
    unused = floor + UNUSED_CHARACTER_STEP * sum(1 for piece, _ in vocab if len(piece) == 1)
    rounded = [(piece, round(floor if len(piece) == 1 and score <= unused else score, 4)) for piece, score in vocab]
    return sorted(rounded, key=lambda entry: (-entry[1], entry[0]))


def _normalizers(settings: CorpusSettings, *, has_dotless_i: bool) -> Normalizers:
    steps = [normalizers.NFD(), normalizers.StripAccents()] if settings.strip_accents else []
    if has_dotless_i and not settings.cased:  # Unicode's default pairs I with i
        turkish = [normalizers.Replace("I", DOTLESS_I), normalizers.Replace(DOTTED_CAPITAL_I, "i")]
        steps = [normalizers.NFC(), *turkish, *steps]
    return [*steps, normalizers.NFC(), *([] if settings.cased else [normalizers.Lowercase()])]


def _count_characters(sample: Sequence[str]) -> Counter[str]:
    text = unicodedata.normalize("NFC", " ".join(sample))
    counts = np.zeros(0x110000, np.int64)
    np.add.at(counts, np.frombuffer(text.encode("utf-32-le"), "<u4"), 1)
    return Counter({chr(code): int(counts[code]) for code in np.flatnonzero(counts)})


def _count_normalized(characters: Counter[str], tokenizer: Tokenizer) -> Counter[str]:
    """How often each character occurs once the text is normalized."""
    normalized: Counter[str] = Counter()
    for original, count in characters.items():
        for character in "".join(tokenizer.normalizer.normalize_str(original).split()):
            normalized[character] += count
    return normalized


def _alphabet(characters: Counter[str], tokenizer: Tokenizer, vocab_size: int) -> list[str]:
    """The commonest characters, as many as deserve a token and fit the vocabulary."""
    is_wordpiece = isinstance(tokenizer.model, models.WordPiece)
    alphabet, used, covered, enough = [], len(SPECIALS), 0, ALPHABET_COVERAGE * characters.total()
    for character, count in characters.most_common():
        used += 1 + (is_wordpiece and _continues_words(character, tokenizer))
        if used > vocab_size or (covered >= enough and used > SPARE_ROOM * vocab_size):
            break
        alphabet.append(character)
        covered += count
    return sorted(alphabet)


def _continues_words(character: str, tokenizer: Tokenizer) -> bool:
    return len(tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(f"a{character}"))) == 1


def sample_text(sources: Sequence[RawSource], settings: CorpusSettings) -> list[str]:
    """A repeatable sample, spread evenly over the corpus."""
    budget = SAMPLE_CHARACTERS[settings.tokenizer_kind or "wordpiece"]
    return bottom_k_sample(_all_text(sources, settings, budget), budget)


def bottom_k_sample(texts: Iterable[str], budget: int) -> list[str]:
    """The distinct texts that come first in the order of their hashes, which is a fair draw in one pass."""
    kept: dict[int, str] = {}
    highest_first: list[int] = []
    size, ceiling = 0, 1 << 64
    for text in texts:
        key = xxhash.xxh3_64_intdigest(text.encode())
        if key < ceiling and key not in kept:
            kept[key] = text
            heapq.heappush(highest_first, -key)
            size += len(text) + PIECE_OVERHEAD
            while size > budget:
                ceiling = -heapq.heappop(highest_first)
                size -= len(kept.pop(ceiling)) + PIECE_OVERHEAD
    return [kept[key] for key in sorted(kept)]


def _all_text(sources: Sequence[RawSource], settings: CorpusSettings, budget: int) -> Iterator[str]:
    total, done = sum(size_of(origin) for source in sources for origin in source.inputs), 0
    with progress_bar("Sampling text") as show:
        for source in sources:
            limit = CHARACTERS_PER_TOKEN * (settings.max_tokens or math.inf)
            if settings.streaming and isinstance(source.inputs[0], DataSet):
                limit = min(limit, budget)  # or the whole stream would be downloaded twice
            tally, characters = ReadingTally(), 0
            for origin in source.inputs:
                reader = Reader(origin, settings)
                for count, piece in enumerate(pieces(reader.parts(), PIECE_LENGTH)):
                    if count % 1024 == 0:
                        show((done + reader.share_read * size_of(origin)) / (total + 1), "")
                    yield piece.text
                    if (characters := characters + len(piece.text)) > limit:
                        break
                tally += reader.tally
                done += size_of(origin)
                if characters > limit:
                    break
            if not characters:
                raise no_text_error(source.name, tally)
