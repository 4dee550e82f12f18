"""Searching untrusted text for a pattern, in bounded time and with one verdict under any load."""

import time

import regex

from rl_rewards.rewards.re2_syntax import Untranslatable, to_re2

CPU_SECONDS = 1.0  # for a search that has to backtrack

_RE2_BYTES = 64 << 20


class Pattern:
    """A pattern in the syntax of `regex`. RE2 decides in linear time, or at least rules texts out."""

    def __init__(self, source: str) -> None:
        import re2  # a native library that few runs need

        self._backtracking = regex.compile(source, regex.DOTALL)
        options = re2.Options()
        options.log_errors, options.max_mem = False, _RE2_BYTES
        try:
            translation, self.is_linear = to_re2(source)
            self._linear = re2.compile(translation.encode(), options)
        except (Untranslatable, re2.error):
            self._linear, self.is_linear = None, False

    def found_in(self, text: str) -> bool:
        """Raises `TimeoutError` if finding out takes over `CPU_SECONDS`."""
        if self._linear and not self._linear.search(text.encode(errors="surrogatepass")):
            return False
        return self.is_linear or self._backtrack(text)

    def _backtrack(self, text: str) -> bool:
        # The timeout of `regex` counts the time of all threads, so a search that they cut short starts again.
        timeout = 1.25 * CPU_SECONDS
        while True:
            started = time.thread_time()
            try:
                found = bool(self._backtracking.search(text, timeout=timeout, concurrent=True))
            except TimeoutError:
                found = None
            if time.thread_time() - started >= CPU_SECONDS:
                raise TimeoutError
            if found is not None:
                return found
            timeout *= 2
