"""NeMo Gym's real agent and its request and response models, against our server. The model is scripted."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import pytest
import uvicorn
from nemo_gym import server_utils
from nemo_gym.base_resources_server import BaseVerifyRequest, BaseVerifyResponse
from nemo_gym.config_types import AggregateMetricsRequest
from nemo_gym.global_config import GlobalConfigDictParser, GlobalConfigDictParserConfig
from omegaconf import OmegaConf
from responses_api_agents.simple_agent.app import SimpleAgent, SimpleAgentConfig, SimpleAgentRunRequest

from rl_rewards import Length, Log, Tolerate, as_reward, load
from tests.support import fake_servers
from tests.support.docs import ROOT
from tests.support.policy import byte_tokenizer
from tests.support.rollouts import QUESTION, expected_rollouts, write_rollout_config
from tests.support.server import ServerProcess, asynchronous, output_message, serving, verify_request

RECIPE = ROOT / "recipes/nemo_gym"


@as_reward
def number(sample):
    return float(sample.final_text)


def gym_config(ports):
    """The recipe's config, as Gym's parser resolves it."""
    model = {"policy_model": {"responses_api_models": {"scripted": {"entrypoint": "app.py"}}}}
    config = OmegaConf.merge(OmegaConf.load(RECIPE / "gym.yaml"), model)
    config.allow_openai_version_skew = True  # verifiers, in this same environment, needs a later SDK.
    for name, port in ports.items():
        (servers,) = config[name].values()
        (server,) = servers.values()
        server.update(host="127.0.0.1", port=port)
    options = GlobalConfigDictParserConfig(
        initial_global_config_dict=config, skip_load_from_cli=True, skip_load_from_dotenv=True, offline=True
    )
    return GlobalConfigDictParser().parse(options)


def port_of(url):
    return int(url.rpartition(":")[2])


def model_reply(*output, **fields):
    return verify_request(QUESTION, list(output))["response"] | fields


@asynccontextmanager
async def running_agent(url, replies):
    """Gym's simple agent, with the resources server at `url` and a model that gives these replies in turn."""
    script = iter(replies)
    with fake_servers.serving(lambda _: next(script)) as model, socket.create_server(("127.0.0.1", 0)) as own:
        ports = {"rewards": port_of(url), "policy_model": model.port, "rewards_agent": own.getsockname()[1]}
        config = gym_config(ports)
        client = server_utils.ServerClient(
            head_server_config=dict(config.head_server), global_config_dict=config
        )
        settings = OmegaConf.to_container(config.rewards_agent.responses_api_agents.simple_agent)
        agent = SimpleAgent(config=SimpleAgentConfig(name="rewards_agent", **settings), server_client=client)
        server = uvicorn.Server(uvicorn.Config(agent.setup_webserver(), log_level="error"))
        task = asyncio.create_task(server.serve([own]))
        async with aiohttp.ClientSession() as session:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(server_utils, "_GLOBAL_AIOHTTP_CLIENT", session)
                try:
                    yield agent
                finally:
                    server.should_exit = True
                    await task


async def roll_out(agent, **row):
    asked = {"input": [{"role": "user", "content": QUESTION}]}
    return await agent.run(
        SimpleNamespace(cookies={}), SimpleAgentRunRequest(responses_create_params=asked, **row)
    )


@asynchronous
async def test_the_recipe_pays_a_whole_right_answer_only(tmp_path):
    # This is how Gym starts a server.
    config = gym_config({})
    config.rewards.resources_servers.rewards.port = 0
    env = {"NEMO_GYM_CONFIG_DICT": OmegaConf.to_yaml(config), "NEMO_GYM_CONFIG_PATH": "rewards"}
    thinking = {"type": "reasoning", "id": "t", "summary": [{"type": "summary_text", "text": "It is 54."}]}
    replies = [
        model_reply(output_message("It is 54.")),
        model_reply(thinking, output_message("I cannot tell.")),
        model_reply(output_message("He has 54"), incomplete_details={"reason": "max_output_tokens"}),
    ]
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen([sys.executable, "app.py"], cwd=RECIPE, stderr=log, env=os.environ | env)
    try:
        async with running_agent(ServerProcess(process, tmp_path / "log").url, replies) as agent:
            results = [await roll_out(agent, expected_answer="54") for _ in replies]
    finally:
        process.terminate()
        process.wait(30)
    assert [(result.reward, result.mask_sample) for result in results] == [(1, 0), (0, 0), (0, 0)]
    assert results[0].expected_answer == "54"


@asynchronous
async def test_a_rollout_gets_the_one_score(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    texts, expected = zip(*expected_rollouts("", 40, tmp_path), strict=True)
    replies = [model_reply(output_message(text)) for text in texts]
    reward = load(write_rollout_config(tmp_path / "reward.yaml", tmp_path))
    async with serving(reward) as server, running_agent(server.url, replies) as agent:
        results = [await roll_out(agent, answer="54") for _ in replies]
    assert [result.reward for result in results] == pytest.approx(list(expected))


@asynchronous
async def test_a_masked_sample_is_marked_and_a_failure_is_an_error():
    replies = [model_reply(output_message(text)) for text in ("-3", "oops", "-1")]
    async with serving(Tolerate(number)) as server, running_agent(server.url, replies) as agent:
        results = [await roll_out(agent) for _ in replies]
        request = AggregateMetricsRequest(verify_responses=[result.model_dump() for result in results])
        metrics = await agent.aggregate_metrics(request)
    assert [result.mask_sample for result in results] == [False, True, False]
    assert results[1].failure_kind == "rl_rewards:masked" and "could not convert" in results[1].failure_reason
    assert metrics.key_metrics == {"mean/reward": -2}

    async with serving(number) as server, running_agent(server.url, replies[1:]) as agent:
        with pytest.raises(aiohttp.ClientResponseError, match="503"):
            await roll_out(agent)


@asynchronous
async def test_the_sample_has_the_calls_and_their_results(tmp_path):
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"a": 54}'}
    replies = [model_reply(call), model_reply(output_message("Done."))]
    reward = Log(as_reward(lambda sample: sample.tool_calls[0].arguments["a"]), tmp_path / "log.jsonl")
    async with serving(reward) as server, running_agent(server.url, replies) as agent:
        assert (await roll_out(agent)).reward == 54
    row = json.loads((tmp_path / "log.jsonl").read_text())
    assert [message["role"] for message in row["completion"]] == ["assistant", "tool", "assistant"]


@pytest.mark.parametrize("prefix", ["", server_utils.rollout_path_prefix("3-1")])
@asynchronous
async def test_in_training_the_generated_tokens_are_counted(prefix):
    ids = {"prompt_token_ids": [1], "generation_token_ids": [2] * 30, "generation_log_probs": [-1.0] * 30}
    request = BaseVerifyRequest.model_validate(verify_request(QUESTION, [output_message("54") | ids]))
    async with serving(Length(100, buffer=100)) as server:
        _, reply = await server.post(request.model_dump(mode="json"), f"{prefix}/verify")
    response = BaseVerifyResponse.model_validate(reply)
    assert (response.reward, response.response) == (pytest.approx(-0.3), request.response)
