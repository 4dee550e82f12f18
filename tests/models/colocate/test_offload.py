"""Waking and sleeping, with a copy in host memory standing in for the GPU's."""

import pytest
import torch

from rl_rewards import RewardModel, Sample
from rl_rewards.models.engines.transformers import offload
from tests.support.colocation import GIB, pretend_cuda
from tests.support.scoring import assert_right, groups

GPU = torch.device("cuda:0")


@pytest.fixture
def visit(monkeypatch):
    """Gives a module's `WeightOffloader`, and the buffers that it has copied to the pretend GPU."""

    def visit(module, free=40 * GIB):
        pretend_cuda(monkeypatch, lambda _: free)
        monkeypatch.setattr(offload, "_unpin", lambda *_: None)
        visitor, copies = offload.WeightOffloader(module, GPU), []
        visitor._host_buffer.to = lambda _: copies.append(visitor._host_buffer.clone()) or copies[-1]
        return visitor, copies

    return visit


@pytest.mark.parametrize("bits", [4, 8])
def test_the_state_of_bitsandbytes_goes_with_the_weights(visit, bits):
    from bitsandbytes import nn

    if bits == 4:
        layer = nn.Linear4bit(128, 64, compress_statistics=True, quant_type="nf4").to("cpu")
        layer.support_avx512bf16_for_cpu = False  # as on a GPU
    else:
        layer = nn.Linear8bitLt(128, 64, has_fp16_weights=False).to("cpu")
    inputs = torch.randn(3, 128, generator=torch.Generator().manual_seed(0))
    visitor, copies = visit(layer.requires_grad_(False))
    expected = layer(inputs)  # an 8-bit layer moves its scales to another attribute here

    def homes():
        if bits == 4:
            state = layer.weight.quant_state
            tensors = [state.absmax, state.code, state.offset, state.state2.absmax, state.state2.code]
        else:
            tensors = [layer.state.CB, layer.state.SCB]
        return {tensor.untyped_storage().data_ptr() for tensor in (layer.weight, *tensors)}

    for _ in range(2):
        visitor.wake()
        assert homes() == {copies[-1].data_ptr()}
        assert torch.equal(layer(inputs), expected)
        visitor.sleep()
        assert homes() == {visitor._host_buffer.data_ptr()}
    assert copies[0].nbytes < 128 * 64 * 1.5


def test_the_prefix_cache_takes_only_the_room_that_there_is(tiny, visit, forward_passes, caplog):
    checkpoint, pairs, room = tiny(), groups(count=8, size=8), 4 << 20
    with RewardModel(checkpoint.path, colocate=True, cache_bytes="1GiB") as reward:
        engine = reward._engine_thread.engine
        engine._offloader, _ = visit(engine.model, free=GIB // 2 + room)

        def run_out_of_memory(_):
            if engine._cache.capacity * engine._cache_bytes_per_token > room:
                raise torch.OutOfMemoryError("CUDA out of memory")

        assert_right(reward, checkpoint, pairs[:2])
        with forward_passes(run_out_of_memory) as passes:
            reward.score([Sample(*pair) for pair in pairs])
        assert engine._cache.capacity > 0 and len(passes) <= 3
    assert caplog.text.count("of prefix cache, not 1.0 GiB") == 1
