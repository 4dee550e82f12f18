# The weights take 145 GB, so they are spread over the GPUs in view.
type: model
model: Qwen/Qwen2.5-Math-RM-72B
device_map: auto
