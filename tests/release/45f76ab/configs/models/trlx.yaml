# A raw state dict. The base and the tokenizer are known for this name; other checkpoints need both lines.
type: model
model: Dahoas/gptj-rm-static
base: EleutherAI/gpt-j-6B
tokenizer: gpt2
dtype: float16
separator: ""  # as in training. `score --format rrhf` puts a space there, as RRHF's script does.
