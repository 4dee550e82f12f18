"""The same rollout gets the same score, whichever way it comes."""

import asyncio
import json
import random
from types import SimpleNamespace

import pytest

from rl_rewards import Length, Sample, load
from rl_rewards.trainers import slime_reward, verl_compute_score
from tests.support.commands import COMMAND, run
from tests.support.docs import examples
from tests.support.policy import CHATML, Trainer, byte_tokenizer
from tests.support.rewards import values
from tests.support.rollouts import QUESTION, expected_rollouts, write_rollout_config
from tests.support.server import chatml, output_message, serving, verify_request
from tests.support.slime import Arguments, SlimeSample
from tests.support.templates import assistant, user


async def scores_from_the_manuals_snippets(reward, texts):
    """ART, tinker-cookbook and AReaL are not installed, so their objects are stand-ins."""
    page, tokenizer, prompt = {}, byte_tokenizer(), [user(QUESTION)]
    for example in examples("trainers/others.md"):
        exec(example.code, page)
    page["reward"] = reward
    workflow = page["RewardedWorkflow"]()
    workflow.tokenizer = tokenizer

    scores = {"art": [], "tinker": [], "areal": []}
    for text in texts:
        trajectory = SimpleNamespace(
            messages=[*prompt, assistant(text)].copy,
            messages_and_choices=[SimpleNamespace(finish_reason="stop")],
            metadata={"answer": "54"},
        )
        await page["score_group"](SimpleNamespace(trajectories=[trajectory]))
        scores["art"].append(trajectory.reward)
        ids = tokenizer.encode(text)
        scores["tinker"].append(await page["reward_for_step"](workflow, prompt, "54", ids, None))
        response = SimpleNamespace(output_tokens=ids, stop_reason="stop")
        scores["areal"].append(
            await workflow._compute_rewards(response, "", {"messages": prompt, "answer": "54"})
        )
    return scores


@pytest.mark.parametrize("prefill", ["", "<think>", "[THINK]"])
def test_every_way_gives_the_expected_score(prefill, tmp_path):
    chance = random.Random(0)
    byte_tokenizer().save_pretrained(tmp_path / "bytes")
    texts, expected = zip(*expected_rollouts(prefill, 200, tmp_path / "bytes"), strict=True)
    count = len(texts)
    told = write_rollout_config(tmp_path / "told.yaml", tmp_path / "bytes", prefill=prefill)
    untold = write_rollout_config(tmp_path / "untold.yaml", tmp_path / "bytes")
    scores = {"python": values(load(untold), [Sample(QUESTION, t, "54", prefill=prefill) for t in texts])}

    template = CHATML + "{% if add_generation_prompt %}" + prefill + "{% endif %}"
    scores["trl"] = load(untold)(
        prompts=[[user(QUESTION)]] * count,
        completions=[[assistant(text)] for text in texts],
        answer=["54"] * count,
        log_metric=Trainer(byte_tokenizer(), chat_template=template).log_metric,
    )

    compute_score = verl_compute_score(load(told))
    scores["verl"] = [compute_score("math", text, "54")["score"] for text in texts]

    async def get_reward():
        prompt = chatml(QUESTION) + prefill
        queries = [prompt + text + chance.choice(["<|im_end|>", "<|im_end|><pad><pad>"]) for text in texts]
        async with serving(load(untold)) as client:
            return await client.rewards(
                {"query": queries, "prompts": [prompt] * count, "labels": ["54"] * count}
            )

    scores["server"] = asyncio.run(get_reward())

    rollouts = [SlimeSample(chatml(QUESTION) + prefill, f"{text}<|im_end|>", "54") for text in texts]
    scores["slime"] = asyncio.run(slime_reward(load(untold))(Arguments(), rollouts))

    async def verify():
        async with serving(load(told)) as client:
            bodies = [verify_request(QUESTION, [output_message(text)], answer="54") for text in texts]
            replies = await asyncio.gather(*(client.post(body, "/verify") for body in bodies))
            return [reply["reward"] for _, reply in replies]

    scores["nemo gym"] = asyncio.run(verify())

    scores |= asyncio.run(scores_from_the_manuals_snippets(load(told), texts))

    rows = "".join(json.dumps({"prompt": QUESTION, "completion": t, "answer": "54"}) + "\n" for t in texts)
    printed = run(*COMMAND, "score", told, input=rows, check=True).stdout
    scores["file"] = [json.loads(line)["score"] for line in printed.splitlines()]

    assert len({round(score) for score in expected}) == 3
    assert scores == dict.fromkeys(scores, pytest.approx(list(expected)))


@pytest.mark.parametrize("loop", ["[PAD]", "</s>\n"])
def test_a_loop_of_fillers_is_penalised_by_the_server_too(loop):
    async def get_reward():
        async with serving(Length(100, tokenizer=byte_tokenizer())) as client:
            return await client.rewards({"query": [chatml(QUESTION) + "54" + loop * n for n in (0, 1000)]})

    assert asyncio.run(get_reward()) == [0, -1]
