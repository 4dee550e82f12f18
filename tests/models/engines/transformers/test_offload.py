"""The offloader moves every weight. A second copy in host memory plays the part of the GPU's copy."""

import pytest
import torch

from rl_rewards import RewardModel, Sample
from rl_rewards.models.engines.transformers import offload
from tests.support.colocation import GIB, fake_cuda
from tests.support.scoring import assert_scores_match, groups

GPU = torch.device("cuda:0")


@pytest.fixture
def make_offloader(monkeypatch):
    """Return a function that gives a module's offloader, and the buffers that it copies to the fake GPU."""

    def make_offloader(module, free=40 * GIB):
        fake_cuda(monkeypatch, lambda _: free)
        monkeypatch.setattr(offload, "_unpin", lambda *_: None)
        offloader = offload.WeightOffloader(module, GPU)
        copies = []

        def copy_to_gpu(device):
            copies.append(offloader._host_buffer.clone())
            return copies[-1]

        offloader._host_buffer.to = copy_to_gpu
        return offloader, copies

    return make_offloader


@pytest.mark.parametrize("bits", [4, 8])
def test_the_state_of_bitsandbytes_goes_with_the_weights(make_offloader, bits):
    from bitsandbytes import nn

    if bits == 4:
        layer = nn.Linear4bit(128, 64, compress_statistics=True, quant_type="nf4").to("cpu")
        layer.support_avx512bf16_for_cpu = False  # This selects the layout that a GPU uses.
    else:
        layer = nn.Linear8bitLt(128, 64, has_fp16_weights=False).to("cpu")
    inputs = torch.randn(3, 128, generator=torch.Generator().manual_seed(0))
    offloader, copies = make_offloader(layer.requires_grad_(False))
    expected = layer(inputs)  # An 8-bit layer moves its scales to another attribute in this call.

    def storage_addresses():
        if bits == 4:
            state = layer.weight.quant_state
            tensors = [state.absmax, state.code, state.offset, state.state2.absmax, state.state2.code]
        else:
            tensors = [layer.state.CB, layer.state.SCB]
        return {tensor.untyped_storage().data_ptr() for tensor in (layer.weight, *tensors)}

    for _ in range(2):
        offloader.wake()
        assert storage_addresses() == {copies[-1].data_ptr()}
        assert torch.equal(layer(inputs), expected)
        offloader.sleep()
        assert storage_addresses() == {offloader._host_buffer.data_ptr()}
    assert copies[0].nbytes < 128 * 64 * 1.5


def test_the_prefix_cache_takes_only_the_room_that_there_is(tiny, make_offloader, forward_passes, caplog):
    checkpoint, pairs, room = tiny(), groups(count=8, size=8), 4 << 20
    with RewardModel(checkpoint.path, colocate=True, cache_bytes="1GiB") as reward:
        engine = reward._engine_thread.engine
        engine._offloader, _ = make_offloader(engine.model, free=GIB // 2 + room)

        def run_out_of_memory(_):
            if engine._cache.capacity * engine._cache_bytes_per_token > room:
                raise torch.OutOfMemoryError("CUDA out of memory")

        assert_scores_match(reward, checkpoint, pairs[:2])
        with forward_passes(run_out_of_memory) as passes:
            reward.score([Sample(*pair) for pair in pairs])
        assert engine._cache.capacity > 0 and len(passes) <= 3
    assert caplog.text.count("of prefix cache, not 1.0 GiB") == 1


def test_every_tensor_is_kept_in_one_aligned_buffer():
    module = torch.nn.Sequential(
        torch.nn.Linear(3, 3).bfloat16(), torch.nn.BatchNorm1d(5), torch.nn.Linear(3, 3)
    )
    module[2].weight = module[0].weight
    module.register_buffer("mask", torch.tensor([[True, False, True]] * 2).T)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    offloader = offload.WeightOffloader(module, torch.device("cpu"))
    offloader.wake()
    offloader.sleep()
    after = module.state_dict()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert len({tensor.untyped_storage().data_ptr() for tensor in after.values()}) == 1
    assert {tensor.storage_offset() * tensor.itemsize % 256 for tensor in after.values()} == {0}
    assert module[2].weight is module[0].weight
