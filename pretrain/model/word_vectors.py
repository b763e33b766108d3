"""Word vectors from which tokens occur together: pointwise mutual information, factorised (Levy and Goldberg 2014).

Counting reads in seconds what a short run never gets to, so its embeddings need not start as noise.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from multicourse.pretrain.corpus.store import Source

MOST_TOKENS, STRETCH = 1 << 25, 1 << 16  # to count, and to read at once
MOST_WORDS, MOST_CONTEXTS, FEWEST_OCCURRENCES = 1 << 14, 1 << 12, 5
REACH = 4  # tokens on each side
SMOOTHING = 0.75  # of the contexts' counts, or the rarest would say the most
ROUNDS = 4  # of subspace iteration
COUNTED_SHARE = 0.7  # of an embedding's variance. The rest stays random, which keeps similar words apart


@torch.no_grad()
def start_at_word_vectors(tables: Sequence[Tensor], sources: Sequence[Source], token_counts: np.ndarray) -> None:
    """Blend the vectors into random tables [vocabulary, width], at the tables' scale. Rare tokens stay as they are."""
    words = np.argsort(-token_counts, kind="stable")[: min((token_counts >= FEWEST_OCCURRENCES).sum(), MOST_WORDS)]
    if not len(words):
        return
    profiles = associations(neighbour_counts(sources, words, len(token_counts)))
    vectors = leading_directions(profiles, tables[0].shape[1])
    is_known = vectors.any(dim=1)
    vectors, rows = torch.nn.functional.normalize(vectors[is_known]), torch.from_numpy(words)[is_known]
    for table in tables:
        random = table[rows]
        table[rows] = (1 - COUNTED_SHARE) ** 0.5 * random + COUNTED_SHARE**0.5 * random.norm(dim=1).mean() * vectors


def neighbour_counts(sources: Sequence[Source], words: np.ndarray, vocab_size: int) -> Tensor:
    """[words, contexts]: how often each is within reach of each in a document. The first words are the contexts."""
    other, contexts = len(words), min(len(words), MOST_CONTEXTS)  # one more row and column take all else
    row_of = np.full(vocab_size, other)
    row_of[words] = np.arange(len(words))
    counts = np.zeros((other + 1, contexts + 1), np.float32)
    for tokens, breaks in _stretches(sources):
        rows = np.insert(row_of[tokens], np.repeat(breaks, REACH), other)
        starts, columns = rows * counts.shape[1], np.minimum(rows, contexts)
        for gap in range(1, REACH + 1):
            for cells in (starts[gap:] + columns[:-gap], starts[:-gap] + columns[gap:]):
                np.add.at(counts.ravel(), cells, np.float32(1))
    return torch.from_numpy(counts)[:-1, :-1]


def associations(counts: Tensor) -> Tensor:
    """In place: each word's positive mutual information with each context, as a unit vector less the words' mean."""
    usual = counts.sum(0) ** SMOOTHING
    counts.div_(counts.sum(1, keepdim=True)).div_(usual / usual.sum()).log_().nan_to_num_(0).clamp_(min=0)
    lengths = counts.norm(dim=1, keepdim=True)
    counts.div_(lengths.clamp(min=1e-9))
    return counts.sub_(counts.mean(0)).mul_(lengths > 0)


def leading_directions(matrix: Tensor, width: int) -> Tensor:
    """[rows, width]: about the span of the first left singular vectors, in a random basis.

    An SVD's basis changes with rounding, so a run would depend on its number of threads.
    """
    directions = _whitened(matrix @ torch.randn(matrix.shape[1], width))
    for _ in range(ROUNDS):
        directions = _whitened(matrix @ _whitened(matrix.T @ directions))
    return directions


def _whitened(columns: Tensor) -> Tensor:
    """The nearest orthonormal columns. What a small vocabulary cannot fill stays empty."""
    variances, axes = torch.linalg.eigh(columns.double().T @ columns.double())
    return columns @ (axes / (variances + 1e-6 * variances[-1] + 1e-12).sqrt() @ axes.T).float()


def _stretches(sources: Sequence[Source]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Tokens, and where documents start in them. A large corpus is sampled evenly, by its weights if it has any."""
    weights = [len(source.train.tokens) if source.weight is None else source.weight for source in sources]
    for source, weight in zip(sources, weights, strict=True):
        size, ends = len(source.train.tokens), source.train.ends
        spacing = max(STRETCH, round(STRETCH * size * sum(weights) / (MOST_TOKENS * weight)))
        for first in range(0, size, spacing):
            last = min(first + STRETCH, size)
            yield source.train.stretch(first, last), ends[slice(*np.searchsorted(ends, [first, last]))] - first
