import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModel

from multicourse.models import fused, kernels
from multicourse.models.dropout import QuickDropout, add_dropped
from multicourse.models.kernels import attend, attention, use_fast_kernels
from multicourse.train.hardware import _Fp32Matmul


def test_dropout_keeps_the_rate_the_mean_and_its_mask_for_the_gradient():
    torch.manual_seed(0)
    ones = torch.ones(999, 1001, requires_grad=True)
    dropped = QuickDropout(0.1)(ones)
    assert (dropped == 0).float().mean() == pytest.approx(0.1, abs=0.001)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert torch.equal(torch.autograd.grad(dropped.sum(), ones)[0], dropped)
    assert not torch.equal(QuickDropout(0.1)(ones), dropped)
    assert torch.equal(QuickDropout(0.1).eval()(ones), ones)


def test_masks_are_independent_and_follow_the_seed_whatever_was_drawn_before():
    ones = torch.ones(50_000)
    torch.manual_seed(5)
    masks = torch.stack([QuickDropout(0.5)(ones) for _ in range(40)])
    assert (masks.corrcoef() - torch.eye(40)).abs().max() < 0.025  # chance gives 0.0045, and 780 pairs 3.5 times that
    QuickDropout(0.5)(torch.ones(10**6))
    torch.manual_seed(5)
    assert torch.equal(QuickDropout(0.5)(ones), masks[0])


def test_a_dropped_sum_has_the_gradients_of_its_parts():
    parts = residual, values = torch.randn(2, 30, 7, requires_grad=True).unbind()
    torch.manual_seed(0)
    ours = add_dropped(residual, values, 0.3)
    torch.manual_seed(0)
    plain = residual + QuickDropout(0.3)(values)
    torch.testing.assert_close(*((each, torch.autograd.grad(each.square().sum(), parts)) for each in (ours, plain)))


@pytest.mark.parametrize("rate", [0, 0.3])
def test_attention_matches_autograd_on_the_plain_formula(rate):
    torch.manual_seed(0)
    inputs = query, key, value = [torch.randn(2, 3, 5, 4, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    mask, direction = torch.randn(2, 1, 5, 5, dtype=torch.float64), torch.randn(2, 5, 3, 4, dtype=torch.float64)
    torch.manual_seed(1)
    ours, _ = attention(None, query, key, value, mask, scaling=0.5, dropout=rate)
    torch.manual_seed(1)
    kept = QuickDropout(rate)(torch.ones(2, 3, 5, 5, dtype=torch.float64))
    plain = (((query @ key.mT * 0.5 + mask).softmax(-1) * kept) @ value).transpose(1, 2)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(result, inputs, direction) for result in (ours, plain)))


@pytest.mark.parametrize("mask_shape", [None, (5, 1, 6, 6), (1, 3, 6, 6), (5, 1, 1, 6)], ids=str)
@pytest.mark.parametrize("rate", [0, 0.3])
def test_long_rows_attend_in_groups_to_the_same_result(monkeypatch, mask_shape, rate):
    monkeypatch.setattr("multicourse.models.kernels.LONG_ROW", 5)
    monkeypatch.setattr("multicourse.models.kernels.SCORES_AT_ONCE", 2 * 3 * 6 * 6)
    torch.manual_seed(0)
    shapes = [(5, 3, 6, 4)] * 3 + [mask_shape] * bool(mask_shape)
    inputs = query, key, value, *mask = [torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes]
    torch.manual_seed(1)
    ours = attend(query, key, value, *mask or [None], 0.5, rate)
    torch.manual_seed(1)
    kept = torch.cat([QuickDropout(rate)(torch.ones(rows, 3, 6, 6, dtype=torch.float64)) for rows in (2, 2, 1)])
    plain = ((query @ key.mT * 0.5 + sum(mask)).softmax(-1) * kept) @ value
    torch.testing.assert_close(*((each, torch.autograd.grad(each.square().sum(), inputs)) for each in (ours, plain)))


def test_widened_products_round_like_bf16_ones():
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(64, 8).bfloat16(), torch.randn(5, 64).bfloat16()
    with _Fp32Matmul():
        widened = layer(rows)
    torch.testing.assert_close(widened, layer(rows))


def local_model():
    shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3, "intermediate_size": 16}
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0)
    return AutoModel.from_config(AutoConfig.for_model("modernbert", **shape, **ids, vocab_size=9, local_attention=4))


def test_padding_far_from_the_text_has_a_key_and_masks_are_moderate(monkeypatch):
    """cuDNN's gradient is NaN for a query whose log-sum-exp is under -88.7, and huge masks can overflow in it."""
    model, masks = local_model(), []
    inputs = {
        "input_ids": torch.arange(24).view(2, 12) % 9,
        "attention_mask": torch.arange(12) < torch.tensor([[12], [3]]),
    }
    expected = model(**inputs).last_hidden_state[1, :3]
    use_fast_kernels(model)
    monkeypatch.setattr(kernels, "attend", lambda *arguments: masks.append(arguments[3]) or attend(*arguments))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(**inputs).last_hidden_state[1, :3], expected, atol=0.05, rtol=0)
    assert len(masks) == 3
    assert torch.stack(masks).float().logsumexp(-1).min() >= 0
    assert torch.stack(masks).min() >= torch.finfo(torch.float16).min


@pytest.mark.parametrize(("error", "chosen"), [(1, "multicourse"), (1.1, "eager")])
def test_a_gpu_gets_fused_attention_only_if_that_is_right(monkeypatch, error, chosen):
    check = kernels.fused_attention_works.__wrapped__
    monkeypatch.setattr(kernels, "local_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(kernels, "fused_attention_works", lambda _, width: check(torch.device("cpu"), width))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(kernels, "attend", lambda *arguments: error * sdpa(*arguments[:4], scale=arguments[4]))
    use_fast_kernels(model := local_model())
    assert model.config._attn_implementation == chosen


def test_aligned_outputs_have_aligned_rows_off_the_cpu():
    layer = torch.nn.Linear(4, 30, device="meta")
    kernels.align_outputs(layer)
    logits = layer(torch.ones(3, 4, device="meta"))
    assert (logits.shape, logits.stride(0)) == ((3, 30), 64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_gated", [False, True])
def test_our_gelu_is_pytorchs(dtype, is_gated):
    both = (4 * torch.randn(3, 7, 210, generator=torch.Generator().manual_seed(0))).to(dtype).requires_grad_()
    assert fused.serves(both)
    signal, gate = both.double().chunk(2, dim=-1) if is_gated else (both.double(), 1)
    results = (fused.gated_gelu if is_gated else fused.gelu)(both), (torch.nn.functional.gelu(signal) * gate).to(dtype)
    torch.testing.assert_close(*((each, torch.autograd.grad(each.sum(), both)) for each in results))


def test_starting_numba_leaves_pytorch_its_number_of_threads():
    program = (
        "import torch; from multicourse.models import fused\n"
        "for n in (2, 1): torch.set_num_threads(n); fused.gelu(torch.ones(2, 2)); print(torch.get_num_threads())"
    )
    environment = os.environ | {"NUMBA_NUM_THREADS": "3"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment).split() == [b"2", b"1"]
