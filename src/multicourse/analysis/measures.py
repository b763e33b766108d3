"""How alike two sets of vectors are. Each is [samples, width], and row for row of the same inputs."""

from dataclasses import dataclass

import numpy as np

NOISE = 1e-5  # a direction this much weaker than the vectors themselves is rounding, as after a layer norm
SCORES = ("cca", "cka", "shuffled_cca", "shuffled_cka")


@dataclass(frozen=True)
class Activations:
    """One layer's vectors, with the statistics that both measures use."""

    centred: np.ndarray
    whitening: np.ndarray  # [width, rank]: turns `centred` into orthonormal columns
    squares: np.ndarray  # each row's squared length
    scatter: np.ndarray  # [width, width]

    @staticmethod
    def from_vectors(vectors: np.ndarray) -> "Activations":
        centred = vectors.astype(np.float64)
        floor = NOISE**2 * np.vdot(centred, centred) / centred.shape[1]
        centred -= centred.mean(0)
        variances, directions = np.linalg.eigh(scatter := centred.T @ centred)
        real = variances > floor
        squares = np.einsum("ij,ij->i", centred, centred)
        return Activations(centred, directions[:, real] / np.sqrt(variances[real]), squares, scatter)


def similarities(one: Activations, other: Activations, seed: int) -> dict[str, float | None]:
    """CCA and CKA, and what they give by chance: with one side's rows shuffled. None for a side that is constant."""
    if not (one.whitening.size and other.whitening.size):
        return dict.fromkeys(SCORES)
    rows, scores = len(one.centred), list[float]()
    scale = np.sqrt(np.prod([_hsic(side.scatter, side.squares, side.squares) for side in (one, other)]))
    for order in (np.arange(rows), np.random.default_rng(seed).permutation(rows)):
        cross = one.centred.T @ other.centred[order]
        correlations = np.linalg.svd(one.whitening.T @ cross @ other.whitening, compute_uv=False)
        scores += [correlations.clip(max=1).mean(), _hsic(cross, one.squares, other.squares[order]) / scale]
    return {name: float(score) if np.isfinite(score) else None for name, score in zip(SCORES, scores, strict=True)}


def _hsic(cross: np.ndarray, squares: np.ndarray, other_squares: np.ndarray) -> float:
    """The unbiased estimate of Song et al. for linear kernels, but for a factor. It needs no [samples, samples]."""
    rows = len(squares)
    diagonal = rows / (rows - 2) * (squares @ other_squares)
    return np.vdot(cross, cross) - diagonal + squares.sum() * other_squares.sum() / ((rows - 1) * (rows - 2))
