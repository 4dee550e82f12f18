"""A tiny chat model with its tokenizer, built with no download."""

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer():
    """One token a byte, and ChatML's markers."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = specials + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=CHATML
    )


def tiny_policy(folder):
    """Save a two-layer Llama with random weights in `folder`, and return its path."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = byte_tokenizer()
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=2048,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def tiny_judge(folder):
    """The tiny policy, made to answer yes or no to anything, as a judge must."""
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(tiny_policy(folder)).requires_grad_(False)
    model.config.max_position_embeddings = 4096
    model.model.embed_tokens.weight[:, 0] = 1  # a feature that every position has
    model.lm_head.weight[byte_tokenizer().convert_tokens_to_ids(["y", "n"]), 0] = 2
    model.save_pretrained(folder)
    return str(folder)


class Trainer:
    """As much of a TRL trainer as a reward can reach through `log_metric`."""

    def __init__(self, processing_class, **attributes):
        vars(self).update(attributes, processing_class=processing_class)

    def log_metric(self, name, value):
        pass
