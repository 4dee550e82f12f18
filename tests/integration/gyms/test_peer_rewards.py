"""Sql, Json and Grounding beside the functions and on the example rows of NeMo Gym and SkyRL."""

import asyncio
import json
import random
from importlib.resources import files

import jsonschema
import pytest
from resources_servers.bird_sql.app import extract_sql_from_response
from resources_servers.bird_sql.eval_utils import execute_and_compare
from resources_servers.gui_coordinate.app import _compute_reward, _parse_gt, _parse_prediction
from skyrl_gym.envs.sql.utils import compute_score_single

from rl_rewards import Grounding, Json, Sample, Sql
from rl_rewards.rewards.json_schema.calls import as_call
from rl_rewards.rewards.json_schema.placeholders import Placeholders
from tests.support.databases import QUERIES, make_shop

PAIRS = [(reference, query) for reference in QUERIES for queries in QUERIES.values() for query in queries]


def example_rows(server, name):
    path = files(f"resources_servers.{server}") / "data" / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def values(reward, samples):
    with reward:
        return [score.value for score in reward.score(samples)]


def test_sql_agrees_with_nemo_gym(tmp_path):
    path = make_shop(tmp_path)
    samples, wanted = [], []
    for reference, query in PAIRS:
        reply = f"First:\n```sql\nSELECT 1\n```\nBetter:\n```sql\n{query}\n```"
        samples.append(Sample("?", reply, info={"db_id": "shop", "gt_sql": reference}))
        compared = execute_and_compare(path, reference, extract_sql_from_response(reply), asyncio.Semaphore())
        wanted.append(asyncio.run(compared)[0])
    assert values(Sql(tmp_path), samples) == wanted and set(wanted) == {0, 1}


def test_sql_agrees_with_skyrl(tmp_path):
    path = make_shop(tmp_path / "SynSQL-2.5M/databases")
    samples, wanted = [], []
    for reference, query in PAIRS:
        look = "<think>Look.</think><sql>SELECT 1</sql><observation>1</observation>"
        reply = f"{look}<think>Now.</think><solution>{query}</solution>"
        row = {"db_id": "shop", "data": "synsql", "reward_spec": {"ground_truth": reference}}
        samples.append(Sample("?", reply, info=row))
        wanted.append(compute_score_single(reply, reference, path))
    assert values(Sql(tmp_path), samples) == wanted and set(wanted) == {0, 1}


def test_grounding_gives_the_rewards_of_nemo_gym():
    samples, wanted = [], []
    for row in example_rows("gui_coordinate", "example_rollouts"):
        samples.append(Sample("?", row["response"], row["expected_answer"], info={"max_dist": 0.15}))
        wanted.append(row["reward"])
    rng = random.Random(0)
    for row in example_rows("gui_coordinate", "example") * 40:
        goal = _parse_gt(row["expected_answer"])
        x, y = (abs(round(1000 * number) + rng.randint(-150, 150)) for number in goal)
        reply = f"<point>({x}, {y})</point>"
        samples.append(Sample(row["responses_create_params"], reply, row["expected_answer"], info=row))
        wanted.append(_compute_reward(goal, _parse_prediction(reply), row["max_dist"])[0])
    assert values(Grounding(1000), samples) == pytest.approx(wanted, abs=1e-8)


@pytest.mark.parametrize("name", ["example", "structured_outputs_v3_example"])
def test_json_reads_the_rows_of_nemo_gym(name):
    samples, wanted = [], []
    for row in example_rows("structured_outputs", name):
        schema = json.loads(row["schema_str"])
        blank = Sample(row["responses_create_params"], "", info=row)
        for value in (Placeholders(schema).value_for(schema), {}) if row["schema_type"] == "json" else ():
            reply = as_call(blank, json.dumps(value)) if "tool_name" in row else json.dumps(value)
            samples.append(Sample(blank.prompt, reply, info=row))
            wanted.append(jsonschema.Draft202012Validator(schema).is_valid(value))
    assert values(Json(), samples) == wanted and set(wanted) == {0, 1}
