import pytest
import torch
from torch.nn.attention import varlen

from rl_rewards.models.engines.transformers import forward_pass


@pytest.fixture
def three_threads(monkeypatch):
    """Any pack of three rows or more runs in three lanes, however many cores there are."""
    usual = torch.get_num_threads()
    monkeypatch.setattr(forward_pass, "_MIN_ROWS_PER_THREAD", 1)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(usual)


@pytest.fixture
def flash_calls(monkeypatch):
    """Take the GPU's path. torch's wrapper is real; the kernel is written from FlashAttention's rules.

    Lists each call's sequences and keys.
    """
    calls = []
    monkeypatch.setattr(forward_pass, "_MAX_THREADS", 1)

    def kernel(query, key, value, row_offsets, key_offsets, most_rows, most_keys, causal, scale, window, *_):
        calls.append((len(row_offsets) - 1, len(key)))
        assert row_offsets.dtype == key_offsets.dtype == torch.int32
        assert most_rows >= row_offsets.diff().max() and most_keys >= key_offsets.diff().max()
        key, value = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        left, right = window
        outputs, log_sums, sizes = [], [], key_offsets.diff().tolist()
        for q, k, v in zip(
            query.split(row_offsets.diff().tolist()), key.split(sizes), value.split(sizes), strict=True
        ):
            ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
            hidden = ((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0))
            scores = torch.einsum("qhd,khd->hqk", q.float(), k).mul(scale).masked_fill(hidden, -torch.inf)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
            log_sums.append(scores.logsumexp(-1))
        return torch.cat(outputs).to(query.dtype), torch.cat(log_sums, 1), None

    assert varlen.varlen_attn  # importing it registers the operator
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", kernel)
    monkeypatch.setattr(forward_pass, "flash_works", lambda *_: True)
    return calls
