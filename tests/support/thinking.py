"""What opens thinking, closes it, and ends the turn. Spelt out apart from the package's own table."""

FORMS = {
    "think": ("<think>", "</think>", ""),
    "thinking": ("<thinking>", "</thinking>", ""),
    "thought": ("<thought>", "</thought>", ""),
    "seed": ("<seed:think>", "</seed:think>", ""),
    "magistral": ("[THINK]", "[/THINK]", ""),
    "unsloth": ("<start_working_out>", "<end_working_out>", ""),
    "kimi": ("◁think▷", "◁/think▷", ""),
    "openthoughts": (
        "<|begin_of_thought|>",
        "<|end_of_thought|><|begin_of_solution|>",
        "<|end_of_solution|>",
    ),
    "gemma4": ("<|channel>thought\n", "<channel|>", ""),
    "cohere": ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>", "<|END_RESPONSE|>"),
    "harmony": (
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|return|>",
    ),
    "bare harmony": ("analysis", "assistantfinal", ""),
}
