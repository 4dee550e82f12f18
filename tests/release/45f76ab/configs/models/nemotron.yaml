# The reward is the logit of token 0. The weights take 140 GB, so they are spread over the GPUs in view.
type: model
model: nvidia/Llama-3.1-Nemotron-70B-Reward-HF
family: nemotron  # known for this name; a copy under another name needs the line
device_map: auto
