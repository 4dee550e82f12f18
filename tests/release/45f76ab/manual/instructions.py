"""The examples of docs/instructions.md."""

from tests.release.manual import save_config

from rl_rewards import Instructions, Sample

row = {
    "instruction_id_list": ["punctuation:no_comma", "length_constraints:number_words"],
    "kwargs": [{}, {"relation": "at least", "num_words": 5}],
}
(score,) = Instructions(partial=True).score([Sample("Describe rain.", "It is wet.", info=row)])
assert score.value == 0.5 and score.parts["punctuation:no_comma"].value == 1
assert score.reason == "length_constraints:number_words: words: 3, wanted at least 5 (2 too few)"

save_config(r"""
type: gate
condition:
  type: judge
  model: Qwen/Qwen2.5-7B-Instruct
  url: http://127.0.0.1:8000/v1
  rubric: The response makes a real attempt at the request. Ignore its formatting.
reward: instructions
otherwise: 0
""")


def line_count(text: str, lines: int) -> str | None:
    found = len(text.splitlines())
    return None if found == lines else f"{found} lines, wanted {lines}"


reward = Instructions(constraints={"poem:lines": line_count})
row = {"instruction_id_list": ["poem:lines"], "kwargs": [{"lines": 2}]}
assert reward.score([Sample("A couplet?", "Roses are red", row)])[0].reason == "poem:lines: 1 lines, wanted 2"
