"""10,000 samples through a server that spoils a fifth of its requests and restarts once."""

import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from rl_rewards import Judge, RemoteReward, Sample
from tests.support.fake_servers import error, reset, rewards, stall, verdict, worth

SAMPLES = [Sample(f"question {i // 8} ", f"answer {i}") for i in range(10_000)]


class Unreliable:
    """Each request's fate is seeded by its body and its number of tries, so arrival order does not matter."""

    def __init__(self, answer, restart_after):
        self.answer, self.restart_after = answer, restart_after
        self.tries, self.faults, self.due = Counter(), Counter(), threading.Event()

    def __call__(self, seen):
        body = json.dumps(seen.body)
        self.tries[body] += 1
        if len(self.tries) >= self.restart_after:
            self.due.set()
        dice = random.Random(f"{body} {self.tries[body]}")
        if dice.random() >= 0.2:
            return self.answer(seen)
        fault = dice.choice([reset, stall, self.rate_limit, self.garble])
        self.faults[fault.__name__] += 1
        return fault(seen)

    def rate_limit(self, seen):
        return error(429, headers={"Retry-After": "0.05"})

    def garble(self, seen):
        text = json.dumps(self.answer(seen))
        spoilt = [text[:-9], "<html>Bad Gateway</html>", '{"choices": [], "rewards": []}']
        return web.Response(text=spoilt[self.faults["garble"] % 3])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["judge", "remote"])
def test_every_score_is_right_and_in_its_place(serve, kind):
    unreliable = Unreliable(verdict, 4000) if kind == "judge" else Unreliable(rewards, 500)
    server, options = serve(unreliable), {"timeout": 1, "max_in_flight": 256}
    if kind == "judge":
        reward = Judge("m", server.url, template="{question}{response}", **options)
    else:
        reward = RemoteReward(server.url, batch_size=8, **options)
    with ThreadPoolExecutor() as threads, reward:
        call = threads.submit(reward.score, SAMPLES)
        assert unreliable.due.wait(300)
        server.stop()
        time.sleep(0.5)
        server.start()
        scores = call.result(300)
    assert [score.value for score in scores] == pytest.approx(
        [worth(s.prompt + s.completion) for s in SAMPLES]
    )
    assert len(unreliable.faults) == 4
    assert 0.17 < unreliable.faults.total() / unreliable.tries.total() < 0.23
