"""Letting several threads use one channel.

Each thread's requests and their replies form a *conversation*. On the other side, one thread answers all of a
conversation's requests. So a call that blocks holds up no other, and a lock knows its owner.
"""

from collections.abc import Callable
from queue import SimpleQueue
from threading import Lock, RLock, Thread, get_ident, local
from typing import Any

from rl_rewards.rewards.code.inside.limits import MAX_THREADS

_MAIN = ""  # This conversation joins the two main threads.


class Conversations:
    """`read` returns the next message with its conversation. `serve` answers one's requests for ever."""

    def __init__(self, side: str, read: Callable[[], tuple[str, Any]], serve: Callable[[], None]) -> None:
        self._side, self._read, self._serve = side, read, serve
        self._inboxes: dict[str, SimpleQueue[Any]] = {_MAIN: SimpleQueue()}
        self._thread = local()
        self._thread.conversation = _MAIN
        self._reading, self._starting = RLock(), Lock()
        self._listener: Thread | None = None
        self._error: BaseException | None = None

    def current(self) -> str:
        """Return the calling thread's conversation."""
        if not hasattr(self._thread, "conversation"):
            self._thread.conversation = f"{self._side}{get_ident()}"
            self._inboxes.setdefault(self._thread.conversation, SimpleQueue())
            self.listen()
        return self._thread.conversation

    def next_message(self) -> Any:
        """Wait for a message in this thread's conversation. With no listener, the thread reads for itself."""
        inbox = self._inboxes[self.current()]
        while inbox.empty() and self._reading.acquire(blocking=False):
            try:
                if inbox.empty():
                    self._deliver(*self._read())
            finally:
                self._reading.release()
        message = inbox.get() if not (self._error and inbox.empty()) else self._error
        if isinstance(message, BaseException):
            raise message
        return message

    def listen(self) -> None:
        """Have a thread of its own read the channel from now on."""
        with self._starting:
            if self._listener is None:
                self._listener = Thread(target=self._listen, daemon=True)
                self._listener.start()

    def wait_for_listener(self) -> None:
        if self._listener:
            self._listener.join()

    def _listen(self) -> None:
        self._reading.acquire()  # It is never released, so that no other thread reads.
        try:
            while True:
                self._deliver(*self._read())
        except BaseException as error:
            self._error = error
            for inbox in list(self._inboxes.values()):
                inbox.put(error)

    def _deliver(self, conversation: str, message: Any) -> None:
        if conversation not in self._inboxes:
            if len(self._inboxes) > MAX_THREADS:
                raise RuntimeError(f"over {MAX_THREADS} threads make calls")
            self._inboxes[conversation] = SimpleQueue()
            self.listen()
            Thread(target=self._serve_as, args=[conversation], daemon=True).start()
        self._inboxes[conversation].put(message)

    def _serve_as(self, conversation: str) -> None:
        self._thread.conversation = conversation
        try:
            self._serve()
        except BaseException:
            return  # The channel has closed, which the main thread learns too.
