"""The kernels for packed documents, against attention over one document at a time."""

import math
import sys
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from transformers.models.modernbert.modeling_modernbert import apply_rotary_pos_emb

from multicourse.models import attention
from multicourse.models.attention import (
    FlashAttention,
    FusedAttention,
    MaskedAttention,
    PlainAttention,
    Rotation,
    Scope,
    with_best_kernel,
)
from multicourse.models.packed import Execution, count_spans
from tests.support import clean_rows, compiling_with, small, stepper_of

HEADS, WIDTH = 2, 16


def flash_stand_in(query, key, value, boundaries, longest, window, rate):
    """What FlashAttention documents of its variable-length form. A token outside every span stays NaN."""
    assert boundaries.dtype == torch.int32
    context = torch.full_like(query, math.nan)
    for start, stop in pairwise(boundaries.tolist()):
        assert 0 <= stop - start <= longest
        scores = torch.einsum("qhd,khd->hqk", query[start:stop], key[start:stop]) / query.shape[2] ** 0.5
        if window is not None:
            scores = scores.masked_fill(torch.ones_like(scores).triu(-window).tril(window) == 0, -math.inf)
        weights = torch.dropout(scores.softmax(2), rate, train=True)
        context[start:stop] = torch.einsum("hqk,khd->qhd", weights, value[start:stop])
    return context


@pytest.fixture
def flash(monkeypatch):
    """The CPU is offered FlashAttention, and the checks of earlier tests are forgotten."""
    monkeypatch.setattr(attention, "_fast_kernel", lambda *_: FlashAttention)
    monkeypatch.setattr(attention, "_flash", flash_stand_in)
    attention._works.cache_clear()
    yield
    attention._works.cache_clear()


def scope_of(documents, dtype=torch.float32, window=None):
    return Scope(documents, count_spans(documents) + 2, WIDTH, dtype, window)


@pytest.mark.parametrize("kernel", [MaskedAttention, FlashAttention, FusedAttention])
@settings(max_examples=25)
@given(
    text=clean_rows(),
    window=st.none() | st.integers(0, 8) | st.integers(9, 40) | st.just(2**32 + 1),
    rotary=st.booleans(),
)
def test_each_kernel_equals_attention_over_one_document_at_a_time(kernel, text, window, rotary):
    torch.manual_seed(0)
    rows, length = text.documents.shape
    qkv = torch.randn(rows, length, 3 * HEADS * WIDTH, requires_grad=True)
    angles = torch.randn(1, length, WIDTH // 2).repeat(1, 1, 2)
    query, key, value = qkv.view(rows, length, 3, HEADS, WIDTH).unbind(2)
    if rotary:
        query, key = apply_rotary_pos_emb(query, key, angles.cos(), angles.sin(), unsqueeze_dim=2)
    sizes = torch.cat([torch.zeros(1), *(row.unique_consecutive(return_counts=True)[1] for row in text.documents)])
    flat = (part.flatten(0, 1) for part in (query, key, value))
    expected = flash_stand_in(*flat, sizes.cumsum(0).int(), length, window, 0.0).view(rows, length, -1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_flash", flash_stand_in)
        rotation = Rotation.for_heads(angles.cos(), angles.sin(), HEADS) if rotary else None
        found = kernel(scope_of(text.documents, window=window))(qkv, rotation, 0.0)
    direction = torch.randn_like(found)
    torch.testing.assert_close(*((each, torch.autograd.grad(each, qkv, direction)) for each in (found, expected)))


@pytest.mark.parametrize("window", [None, 2])
def test_our_kernels_dropout_has_its_rate_and_its_gradient(window):
    """With one-hot values, the context shows the weights that stayed."""
    torch.manual_seed(0)
    scope, qkv = scope_of(torch.ones(200, WIDTH), window=window), torch.randn(200, WIDTH, 3, HEADS, WIDTH)
    qkv[:, :, 2] = torch.eye(WIDTH)[:, None]
    qkv = qkv.flatten(2).requires_grad_()
    found, whole = FusedAttention(scope)(qkv, None, 0.25), PlainAttention(scope)(qkv, None, 0.0)
    kept = found != 0
    assert kept[whole != 0].float().mean() == pytest.approx(0.75, abs=0.01)
    assert not torch.equal(kept, FusedAttention(scope)(qkv, None, 0.25) != 0)
    direction = torch.randn_like(found)
    queries_and_keys = (
        (each, torch.autograd.grad(each, qkv, direction)[0][..., : 2 * HEADS * WIDTH])
        for each in (found, whole * kept / 0.75)
    )
    torch.testing.assert_close(*queries_and_keys)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cpu_takes_our_kernel_and_a_nan_passes_through_it(dtype):
    chosen = with_best_kernel(scope_of(torch.tensor([[1, 1, 2]]), dtype, window=2), compile=False)
    assert type(chosen) is FusedAttention
    qkv = torch.ones(1, 3, 3 * WIDTH, dtype=dtype)
    qkv[0, 0, WIDTH] = math.nan
    assert chosen(qkv, None, 0.0)[0, :2, 0].isnan().all()


def test_if_numba_fails_a_cpu_takes_the_mask_and_says_so(monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(attention, "_works", attention._works.__wrapped__)
    assert type(with_best_kernel(scope_of(torch.ones(1, 8)), compile=False)) is MaskedAttention
    assert "Our CPU kernel for attention failed its check" in capfd.readouterr().err


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_right_kernel_is_taken_and_its_check_leaves_no_trace_on_the_step(flash, dtype):
    def layer(qkv):
        chosen = with_best_kernel(scope_of(torch.ones(1, 8), dtype, window=500), compile=False)
        assert type(chosen) is FlashAttention
        return chosen(qkv, None, 0.0)

    qkv = torch.randn(1, 8, 3 * WIDTH, requires_grad=True)
    random_state = torch.get_rng_state()
    checkpoint(layer, qkv, use_reentrant=False).sum().backward()
    assert torch.equal(torch.get_rng_state(), random_state)


def with_gradient_of(forward, backward):
    return backward + (forward - backward).detach()


def unsupported(*_):
    raise RuntimeError("no kernel image")


WRONG_KERNELS = {
    "window": lambda q, k, v, spans, longest, window, rate: flash_stand_in(q, k, v, spans, longest, window - 1, rate),
    "leak": lambda q, k, v, spans, *rest: flash_stand_in(q, k, v, torch.cat([spans[:3], spans[4:]]), *rest),
    "nan": lambda *arguments: flash_stand_in(*arguments).index_fill(0, torch.tensor(7), math.nan),
    "gradient": lambda q, k, *rest: flash_stand_in(q, with_gradient_of(k, 0.8 * k), *rest),
    "no dropout": lambda *arguments: flash_stand_in(*arguments[:-1], 0.0),
    "other mask": lambda *arguments: with_gradient_of(flash_stand_in(*arguments), flash_stand_in(*arguments)),
    "error": unsupported,
}


@pytest.mark.parametrize("fault", WRONG_KERNELS)
def test_a_wrong_kernel_is_refused_with_one_warning(flash, monkeypatch, capfd, fault):
    monkeypatch.setattr(attention, "_flash", WRONG_KERNELS[fault])
    for _ in range(2):
        with torch.inference_mode():
            chosen = with_best_kernel(scope_of(torch.ones(1, 8), torch.bfloat16, window=64), compile=False)
        assert type(chosen) is MaskedAttention
    assert capfd.readouterr().err.count("FlashAttention failed its check") == 1


def test_too_few_boundaries_are_an_error():
    with pytest.raises(RuntimeError):
        attention.span_boundaries(torch.tensor([[1, 2, 0]]), max_spans=2)


@pytest.mark.parametrize(
    "changes",
    [{"architecture": "modernbert", "schedule": "mixed", "correction_share": 0.5}, {"architecture": "electra"}],
    ids=str,
)
def test_a_step_with_static_shapes_is_the_same_through_flash_attention(corpus, request, changes):
    """Every pass must be told of enough documents, also after insertions and for a choice of rows."""

    def gradients():
        stepper = stepper_of(small(corpus, **changes, dropout=0, seq_len=64, compile=True))
        stepper.stage.model.speed_up(Execution())
        stepper.engine.accumulate([stepper.stage.batch(range(8), 0)])
        return stepper.engine.gradients()

    expected = gradients()
    request.getfixturevalue("flash")
    torch.testing.assert_close(gradients(), expected, rtol=1e-3, atol=1e-4)
    assert attention._works.cache_info().hits >= 3


def test_a_learned_bias_gets_its_gradient_from_every_traced_layer():
    torch.manual_seed(0)
    documents, bias = torch.tensor([[1, 1, 1, 2], [1, 1, 0, 0]]), torch.randn(1, HEADS, 4, 4, requires_grad=True)
    layers = torch.randn(2, 2, 4, 3 * HEADS * WIDTH, requires_grad=True)
    kernel = with_best_kernel(scope_of(documents)._replace(bias=bias), compile=True)
    with compiling_with("aot_eager"):
        found = sum(attention.compiled(attention._run)(kernel, qkv, None, 0.0).square().sum() for qkv in layers)
    query, key, value = layers.view(2, 2, 4, 3, HEADS, WIDTH).permute(3, 0, 1, 4, 2, 5)
    scores = (query @ key.mT / WIDTH**0.5 + bias).masked_fill(~attention.same_document(documents)[:, None], -math.inf)
    expected = (scores.softmax(-1) @ value).square().sum()
    torch.testing.assert_close(*(torch.autograd.grad(loss, bias) for loss in (found, expected)), rtol=1e-4, atol=1e-4)


def test_flash_attention_traces_whole_and_once_for_any_number_of_documents():
    """The real operator, on the meta device, which also shows that nothing is read back."""
    documents, counter = torch.ones(2, 64, device="meta"), CompileCounterWithBackend("aot_eager")
    qkv = torch.ones(2, 64, 3 * HEADS * WIDTH, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with compiling_with(counter):
        for max_spans in (2, 5, 64):
            kernel = FlashAttention(Scope(documents, max_spans, WIDTH, qkv.dtype, window=2))
            attention.compiled(attention._run)(kernel, qkv, None, 0.1).sum().backward()
    assert (counter.frame_count, qkv.grad.shape) == (1, qkv.shape)
    assert "_flash_attention_forward" in counter.graphs[0].code
