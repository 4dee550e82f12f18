"""Which of several servers gets a request, and which are left alone for now."""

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

FAULTS_IN_A_ROW = 8  # after which a server counts as down
LONGEST_REST_SECONDS = 2.0
IMBALANCE = 1.1  # a replica takes new prompts until it has this many times an even share of the call
REMEMBERED_PROMPTS = 65_536


@dataclass(eq=False)
class Replica:
    url: URL
    in_flight: int = 0
    answered_at: float = -math.inf
    down_since: float | None = None
    rests_until: float = -math.inf
    _faults: int = 0
    _route_urls: dict[str, URL] = field(default_factory=dict)

    def url_of(self, route: str) -> URL:
        """Return the URL of a route. It is kept, because aiohttp is faster with a URL that it has seen."""
        if route not in self._route_urls:
            self._route_urls[route] = with_route(self.url, route)
        return self._route_urls[route]

    def succeed(self) -> None:
        self.answered_at = time.monotonic()
        self.down_since, self.rests_until, self._faults = None, -math.inf, 0

    def fail(self, fault: Fault, sent_at: float) -> None:
        if self.answered_at > sent_at:
            return  # it has answered others meanwhile
        self._faults += 1
        if isinstance(fault, Unreachable) or self._faults >= FAULTS_IN_A_ROW:
            now = time.monotonic()
            self.down_since = self.down_since or now
            rest = min(max((now - self.down_since) / 4, fault.retry_after, 0.1), LONGEST_REST_SECONDS)
            self.rests_until = now + rest * random.uniform(0.5, 1)

    @property
    def ready(self) -> bool:
        """A replica that is down gets one request at a time, so a hung one cannot take every slot."""
        return self.down_since is None or (not self.in_flight and time.monotonic() >= self.rests_until)


Preference = tuple[Replica, ...]  # every replica, the prompt's own first


def choose(preference: Preference, tried: Collection[Replica]) -> Replica:
    """The first ready replica that has not failed this request; failing that, the least bad."""
    if len(preference) == 1:
        return preference[0]
    return min(preference, key=lambda r: (not r.ready, r in tried, 0 if r.ready else r.rests_until))


class Replicas:
    """Gives each prompt a replica and keeps it there, where its prefix is cached.

    The choice is a hash of prompt and URL, so that ranks agree on it, unless that replica already
    has more than its share of the call.
    """

    def __init__(self, urls: Sequence[URL]) -> None:
        self.all: Preference = tuple(map(Replica, urls))
        self._known: OrderedDict[bytes, Preference] = OrderedDict()
        self._lock = threading.Lock()

    def assign(self, prompts: Sequence[str]) -> list[Preference]:
        if len(self.all) == 1:
            return [self.all] * len(prompts)
        load: Counter[Replica] = Counter()
        share = IMBALANCE * len(prompts) / len(self.all)
        assigned = {}
        with self._lock:
            for prompt, count in Counter(prompts).items():
                key = _hash(prompt.encode(errors="surrogatepass"))
                preference = self._known.pop(key, None) or self._place(key, load, share)
                assigned[prompt] = self._known[key] = preference
                load[preference[0]] += count
            while len(self._known) > REMEMBERED_PROMPTS:
                self._known.popitem(last=False)
        return [assigned[prompt] for prompt in prompts]

    def _place(self, key: bytes, load: Counter[Replica], share: float) -> Preference:
        return tuple(sorted(self.all, key=lambda r: (load[r] >= share, _hash(key + bytes(r.url)))))


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()
