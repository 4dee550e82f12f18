"""Sql, Json and Grounding beside the functions of SkyRL and NeMo Gym, in CPU time, workers included.

python -m benchmarks.data_rewards [sql] [json] [grounding]

It needs `skyrl-gym`, `nemo-gym` and `psutil`, and for `json` also `xmltodict` and `openapi-schema-validator`.
"""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import psutil

from rl_rewards import Grounding, Json, Reward, Sample, Sql
from rl_rewards.rewards.json_schema.placeholders import Placeholders
from tests.support.databases import QUERIES, make_shop

GROUP = 8


def cpu_seconds() -> float:
    workers = (child.cpu_times() for child in psutil.Process().children())
    return time.process_time() + sum(times.user + times.system for times in workers)


def compare(title: str, reward: Reward, samples: Sequence[Sample], peer: Callable[[Sample], float]) -> None:
    """Time both on the samples. The first group only warms them up."""
    with reward:
        reward.score(samples[:GROUP])
        peer(samples[0])
        samples = [replace(sample) for sample in samples[GROUP:]]  # A copy forgets how its reply was read.
        start = cpu_seconds()
        found = [score.value for score in reward.score(samples)]
        middle = cpu_seconds()
        wanted = list(map(peer, samples))
        ours, theirs = middle - start, cpu_seconds() - middle
    agreed = sum(abs(one - other) < 1e-6 for one, other in zip(found, wanted, strict=True))
    print(
        f"{title}: {len(samples) / ours:,.0f} against {len(samples) / theirs:,.0f} samples a CPU-second, "
        f"{theirs / ours:.2f}x; {agreed:,} of {len(samples):,} agree, and {sum(map(bool, found)):,} are paid"
    )


def example_rows(server: str, name: str) -> list[dict[str, Any]]:
    path = files(f"resources_servers.{server}") / "data" / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def sql() -> None:
    from resources_servers.bird_sql.app import extract_sql_from_response
    from resources_servers.bird_sql.eval_utils import execute_and_compare
    from skyrl_gym.envs.sql.utils import compute_score_single

    # A comment makes each reply and each group's reference distinct, so that none is answered from a cache.
    rng, samples = random.Random(0), []
    for group in range(101):
        reference = rng.choice(list(QUERIES))
        for member in range(GROUP):
            query = f"/* {member} */ {rng.choice(QUERIES[reference])}"
            reply = f"<think>Easy.</think>\n```sql\n{query}\n```\n<solution>{query}</solution>"
            samples.append(Sample("?", reply, f"{reference} -- {group}", info={"db_id": "shop"}))
    loop = asyncio.new_event_loop()

    def nemo_gym(sample: Sample) -> float:
        query = extract_sql_from_response(sample.completion)
        return loop.run_until_complete(
            execute_and_compare(path, sample.reference, query, asyncio.Semaphore())
        )[0]

    def skyrl(sample: Sample) -> float:
        return compute_score_single(sample.completion, sample.reference, path)

    for orders in (200, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            path = make_shop(Path(folder), orders)
            for peer in (nemo_gym, skyrl):
                compare(f"Sql on {orders:,} rows, {peer.__name__}", Sql(folder), samples, peer)


def json_schema() -> None:
    from resources_servers.structured_outputs.app import SchemaType, StructuredOutputsResourcesServer

    server = StructuredOutputsResourcesServer.model_construct()
    samples = []
    for group, row in enumerate(example_rows("structured_outputs", "example") * 4):
        schema = {**json.loads(row["schema_str"]), "title": f"Schema {group}"}
        server.strictify_schema(schema)  # NeMo Gym demands every property, so both get the schema that does.
        right = Placeholders(schema).value_for(schema)
        for member in range(GROUP):
            reply = json.dumps([right, member] if member % 2 else right)
            samples.append(Sample("?", reply, info={"schema_str": json.dumps(schema)}))

    def nemo_gym(sample: Sample) -> float:
        schema = sample.info["schema_str"]
        return server.evaluate_structured_output_response(SchemaType.JSON, schema, sample.completion)[0]

    compare("Json, nemo_gym", Json(), samples, nemo_gym)


def grounding() -> None:
    from resources_servers.gui_coordinate import app

    rng, samples = random.Random(0), []
    for _ in range(1001):
        reference = f"{rng.uniform(0.4, 0.6):.4f},{rng.uniform(0.4, 0.6):.4f}"
        for _ in range(GROUP):
            reply = f"<point>({rng.randint(400, 600)}, {rng.randint(400, 600)})</point>"
            samples.append(Sample("?", reply, reference, info={"max_dist": 0.15}))

    server, loop = app.GuiCoordinateResourcesServer.model_construct(), asyncio.new_event_loop()
    row = {**example_rows("gui_coordinate", "example_rollouts")[0], "responses_create_params": {"input": "?"}}
    row["response"]["usage"] = None
    request = app.GuiCoordinateVerifyRequest(**row)

    def nemo_gym_verify(sample: Sample) -> float:
        request.expected_answer = sample.reference
        request.response.output[-1].content[0].text = sample.completion
        return loop.run_until_complete(server.verify(request)).reward

    def nemo_gym_formula(sample: Sample) -> float:
        point = app._parse_prediction(sample.completion)
        return app._compute_reward(app._parse_gt(sample.reference), point, 0.15)[0]

    for peer in (nemo_gym_verify, nemo_gym_formula):
        compare(f"Grounding, {peer.__name__}", Grounding(1000), samples, peer)


if __name__ == "__main__":
    benchmarks = {"sql": sql, "json": json_schema, "grounding": grounding}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
