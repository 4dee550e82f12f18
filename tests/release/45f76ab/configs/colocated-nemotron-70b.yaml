# One engine on the eight GPUs of each machine, which the ranks there share. It takes about 20 GiB of each.
type: model
model: nvidia/Llama-3.1-Nemotron-70B-Reward-HF
engine: vllm
colocate: true
tensor_parallel_size: 8
