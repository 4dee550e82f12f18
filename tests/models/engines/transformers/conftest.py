import pytest
import torch
from torch.nn.attention import varlen

from rl_rewards.models.engines.transformers import forward_pass


@pytest.fixture
def three_threads(monkeypatch):
    """Split any pack of three rows or more between three threads, however many cores there are."""
    original_threads = torch.get_num_threads()
    monkeypatch.setattr(forward_pass, "_MIN_ROWS_PER_THREAD", 1)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(original_threads)


@pytest.fixture
def flash_calls(monkeypatch):
    """Take the GPU's path on a CPU, and return a list of each flash call's numbers of sequences and keys.

    torch's wrapper is real. Only the kernel is a fake, which follows FlashAttention's rules.
    """
    calls = []
    monkeypatch.setattr(forward_pass, "_MAX_THREADS", 1)

    def kernel(query, key, value, row_offsets, key_offsets, max_rows, max_keys, causal, scale, window, *_):
        calls.append((len(row_offsets) - 1, len(key)))
        row_counts = row_offsets.diff().tolist()
        key_counts = key_offsets.diff().tolist()
        assert row_offsets.dtype == key_offsets.dtype == torch.int32
        assert max_rows >= max(row_counts) and max_keys >= max(key_counts)

        queries_per_key_head = query.shape[1] // key.shape[1]
        keys = key.float().repeat_interleave(queries_per_key_head, 1).split(key_counts)
        values = value.float().repeat_interleave(queries_per_key_head, 1).split(key_counts)
        max_behind, max_ahead = window
        outputs = []
        log_sums = []
        for q, k, v in zip(query.split(row_counts), keys, values, strict=True):
            # The rows are aligned with the last keys. `ahead` is how far each key is ahead of each row.
            ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
            scores = torch.einsum("qhd,khd->hqk", q.float(), k).mul(scale)
            if max_ahead >= 0:
                scores.masked_fill_(ahead > max_ahead, -torch.inf)
            if max_behind >= 0:
                scores.masked_fill_(ahead < -max_behind, -torch.inf)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
            log_sums.append(scores.logsumexp(-1))
        return torch.cat(outputs).to(query.dtype), torch.cat(log_sums, 1), None

    assert varlen.varlen_attn  # Importing this module registers the operator that is patched next.
    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", kernel)
    monkeypatch.setattr(forward_pass, "flash_works", lambda *_: True)
    return calls
