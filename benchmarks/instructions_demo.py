"""SmolLM2-135M learns from Instructions, with the demo's settings: python -m benchmarks.instructions_demo"""

from typing import Any

from benchmarks.demo import train

TOPICS = (
    "rain Paris bread cats winter chess trains coffee rivers music Rome apples "
    "bees maps sleep books fire Japan horses snow clocks tea Egypt gold"
)
REQUESTS = {
    "with no commas": ("punctuation:no_comma", {}),
    "in under 8 words": ("length_constraints:number_words", {"relation": "less than", "num_words": 8}),
}


def row(topic: str, request: str) -> dict[str, Any]:
    name, arguments = REQUESTS[request]
    return {
        "prompt": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"Describe {topic} {request}."},
        ],
        "instruction_id_list": [name, "keywords:existence"],
        "kwargs": [arguments, {"keywords": [topic]}],
    }


if __name__ == "__main__":
    rows = [row(topic, request) for topic in TOPICS.split() for request in REQUESTS]
    train(rows, "rl_rewards/starters/instructions/reward.yaml")
