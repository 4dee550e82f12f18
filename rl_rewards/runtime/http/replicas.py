"""Balancing requests among a server's replicas, and leaving alone a replica that is down."""

import hashlib
import math
import random
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from yarl import URL

from rl_rewards.runtime.http.faults import Fault, Unreachable
from rl_rewards.runtime.http.urls import with_route

MAX_FAULTS_IN_A_ROW = 8  # A replica with this many counts as down.
MIN_COOLDOWN_SECONDS = 0.1
MAX_COOLDOWN_SECONDS = 2.0
MAX_IMBALANCE = 1.1  # A replica takes new prompts until it has this many times an even share of the call.
MAX_REMEMBERED_PROMPTS = 65_536


@dataclass(eq=False)
class Replica:
    """One server, and its health."""

    url: URL
    in_flight: int = 0
    answered_at: float = -math.inf
    down_since: float | None = None
    cooldown_until: float = -math.inf
    _faults_in_a_row: int = 0
    _route_urls: dict[str, URL] = field(default_factory=dict)

    @property
    def ready(self) -> bool:
        """Whether the replica can take a request.

        A replica that is down gets one request at a time, so that a hung one cannot hold every slot.
        """
        if self.down_since is None:
            return True
        return not self.in_flight and time.monotonic() >= self.cooldown_until

    def url_of(self, route: str) -> URL:
        """Return the URL of a route. It is kept, because aiohttp is faster with a URL that it has seen."""
        if route not in self._route_urls:
            self._route_urls[route] = with_route(self.url, route)
        return self._route_urls[route]

    def record_answer(self) -> None:
        self.answered_at = time.monotonic()
        self.down_since = None
        self.cooldown_until = -math.inf
        self._faults_in_a_row = 0

    def record_fault(self, fault: Fault, sent_at: float) -> None:
        if self.answered_at > sent_at:
            return  # The replica has answered other requests meanwhile, so it is up.
        self._faults_in_a_row += 1
        if isinstance(fault, Unreachable) or self._faults_in_a_row >= MAX_FAULTS_IN_A_ROW:
            now = time.monotonic()
            if self.down_since is None:
                self.down_since = now
            cooldown = max((now - self.down_since) / 4, fault.retry_after, MIN_COOLDOWN_SECONDS)
            self.cooldown_until = now + min(cooldown, MAX_COOLDOWN_SECONDS) * random.uniform(0.5, 1)


Preference = tuple[Replica, ...]  # This has every replica, in the order in which one prompt tries them.


def choose_replica(preference: Preference, tried: Collection[Replica]) -> Replica:
    """Return the first ready replica, preferring one that has not failed this request.

    If none is ready, return the one whose cooldown ends first, with the same preference.
    """
    if len(preference) == 1:
        return preference[0]
    ready = [replica for replica in preference if replica.ready]
    if ready:
        return min(ready, key=lambda replica: replica in tried)
    return min(preference, key=lambda replica: (replica in tried, replica.cooldown_until))


class Replicas:
    """Gives each prompt a replica and keeps it there, where its prefix is cached.

    The choice is a hash of prompt and URL, so that ranks agree on it. A replica that already has more
    than its share of the call is passed over.
    """

    def __init__(self, urls: Sequence[URL]) -> None:
        self.all: Preference = tuple(map(Replica, urls))
        self._remembered: OrderedDict[bytes, Preference] = OrderedDict()
        self._lock = threading.Lock()

    def assign(self, prompts: Sequence[str]) -> list[Preference]:
        """Return each prompt's order of replicas."""
        if len(self.all) == 1:
            return [self.all] * len(prompts)
        load: Counter[Replica] = Counter()
        max_load = MAX_IMBALANCE * len(prompts) / len(self.all)
        assigned = {}
        with self._lock:
            for prompt, count in Counter(prompts).items():
                key = _hash(prompt.encode(errors="surrogatepass"))
                preference = self._remembered.pop(key, None) or self._rank(key, load, max_load)
                self._remembered[key] = preference
                assigned[prompt] = preference
                load[preference[0]] += count
            while len(self._remembered) > MAX_REMEMBERED_PROMPTS:
                self._remembered.popitem(last=False)
        return [assigned[prompt] for prompt in prompts]

    def _rank(self, key: bytes, load: Counter[Replica], max_load: float) -> Preference:
        """Order the replicas by rendezvous hashing, with those that are full last."""

        def sort_key(replica: Replica) -> tuple[bool, bytes]:
            return load[replica] >= max_load, _hash(key + bytes(replica.url))

        return tuple(sorted(self.all, key=sort_key))


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()
