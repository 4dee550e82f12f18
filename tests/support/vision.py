"""Builds tiny vision-language models, and scores with them as their model cards do.

Nothing here shares code with the package. The processors have no part for videos, which needs torchvision.
"""

import json
from pathlib import Path

import numpy
import torch
import transformers
from PIL import Image

from tests.support import checkpoints

TEMPLATE = "{question} Response: {response} Is it right? Answer yes or no."
_SIGLIP = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 32, "patch_size": 4}
_QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_QWEN_VISION = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 64, "intermediate_size": 64}
_QWEN_VISION |= {"out_hidden_size": checkpoints.HIDDEN}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}


def chat_template(picture, takes_strings=True):
    """Return ChatML with `picture` for each image. LLaVA's own template drops a content that is a string."""
    strings = "{% if m.content is string %}{{ m.content }}{% endif %}" if takes_strings else ""
    return (
        "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + strings
        + "{% for b in m.content %}"
        "{% if b.type == 'image' %}" + picture + "{% elif b.type == 'text' %}{{ b.text }}{% endif %}"
        "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _tokenizer(special, **named):
    tokens = checkpoints.tokenizer(template=None)
    tokens.add_tokens([*special, *named.values()], special_tokens=True)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokens.backend_tokenizer, **tokens.special_tokens_map, **named
    )


def _idefics3():
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokens = _tokenizer(
        ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *tiles]
    )
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(images, tokens, 16, chat_template("<image>"))
    return processor, {"vision_config": _SIGLIP, "scale_factor": 2}, {"model_type": "llama"}


def _llava():
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    processor = transformers.LlavaProcessor(
        images,
        _tokenizer(["<image>"]),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=chat_template("<image>\n\n", takes_strings=False),
    )
    return (
        processor,
        {"vision_config": _SIGLIP | {"model_type": "clip_vision_model"}},
        {"model_type": "llama"},
    )


def _gemma3():
    tokens = _tokenizer([], boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<soft>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokens, chat_template("<start_of_image>"), 16)
    settings = {
        "vision_config": _SIGLIP,
        "mm_tokens_per_image": 16,
        "image_token_index": tokens.image_token_id,
    }
    return processor, settings, {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}


def _qwen(processor_name, vision, **text):
    class Processor(getattr(transformers, processor_name)):
        def check_argument_for_proper_class(self, name, part):
            pass

    tokens = _tokenizer(_QWEN_TOKENS)
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=64 * 64)
    processor = Processor(images, tokens, None, chat_template=chat_template("".join(_QWEN_TOKENS[:3])))
    names = ["vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"]
    ids = dict(zip(names, tokens.convert_tokens_to_ids(_QWEN_TOKENS), strict=True))
    return (
        processor,
        {"vision_config": _QWEN_VISION | vision, **ids},
        {"rope_parameters": dict(_MROPE), **text},
    )


LAYOUTS = {
    "idefics3": _idefics3,
    "llava": _llava,
    "gemma3": _gemma3,
    "qwen2_vl": lambda: _qwen("Qwen2VLProcessor", {"embed_dim": 64, "hidden_size": checkpoints.HIDDEN}),
    "qwen2_5_vl": lambda: _qwen("Qwen2_5_VLProcessor", {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": lambda: _qwen(
        "Qwen3VLProcessor", {"deepstack_visual_indexes": [0], "num_position_embeddings": 64}
    ),
    # Its first layer is recurrent, and the class for causal models would load it without its vision tower.
    "qwen3_5": lambda: _qwen(
        "Qwen3VLProcessor",
        {"num_position_embeddings": 64},
        layer_types=["linear_attention", "full_attention"],
        rope_parameters=_MROPE | {"partial_rotary_factor": 1.0},
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
    ),
}


class PlainVision:
    """A model and its processor, run on one whole prompt at a time."""

    def __init__(self, path, model, processor):
        self.path, self.model, self.processor = str(path), model, processor
        self._words = [
            processor.tokenizer.decode([i]).strip().lower() for i in range(len(processor.tokenizer))
        ]

    def inputs(self, text, pictures, *more_turns, system=None):
        turns = [("system", system)] * bool(system) + [("user", text), *more_turns]
        chat = [{"role": role, "content": [{"type": "text", "text": words}]} for role, words in turns]
        chat[bool(system)]["content"][:0] = [{"type": "image"} for _ in pictures]
        rendered = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        images = {"images": [list(pictures)]} if pictures else {}
        return self.processor(text=[rendered], **images, add_special_tokens=False, return_tensors="pt")

    def chance(self, inputs, labels=("yes", "no")):
        """Return the first label's share of the two labels' probability."""
        with torch.inference_mode():
            probabilities = self.model(**inputs, use_cache=False).logits[0, -1].float().softmax(-1)
        first, second = (
            sum(probabilities[i].item() for i, word in enumerate(self._words) if word == label)
            for label in labels
        )
        return first / (first + second)

    def expected(self, question, response, pictures):
        return self.chance(
            self.inputs(TEMPLATE.format(question=question, response=response.strip()), pictures)
        )


def tiny_vision_model(folder, layout):
    """Save a seeded model with its processor, and return it as a `PlainVision`."""
    processor, settings, text_settings = LAYOUTS[layout]()
    tokens = processor.tokenizer
    common = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.08}
    text_config = checkpoints.DECODER_SIZES | common | text_settings
    if layout != "gemma3":
        settings["image_token_id"] = tokens.convert_tokens_to_ids(processor.image_token)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(layout, text_config=text_config, **settings)
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
        for parameter in model.eval().requires_grad_(False).parameters():
            # Some projections start as zeros, and would hide every picture.
            parameter += (0.1 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter)
    model.save_pretrained(folder)
    if "qwen" in layout:  # transformers cannot save a processor that lacks a part.
        tokens.save_pretrained(folder)
        name = type(processor).__base__.__name__
        image_settings = processor.image_processor.to_dict() | {"processor_class": name}
        Path(folder, "preprocessor_config.json").write_text(json.dumps(image_settings))
        Path(folder, "chat_template.jinja").write_text(processor.chat_template)
    else:
        processor.save_pretrained(folder)
    # Either may reload as another class, as the image processor does wherever torchvision is installed.
    processor.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder)
    return PlainVision(folder, model, processor)


def noise(seed, size=(48, 32)):
    """Return a picture of coloured blocks, which differs from every other seed's even after resizing."""
    blocks = numpy.random.default_rng(seed).integers(0, 256, (4, 4, 3), numpy.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)
