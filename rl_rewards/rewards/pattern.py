r"""Searches untrusted text for a pattern, in bounded time and with the same verdict under any load.

Patterns are written in the syntax of `regex`, and translated for RE2, which runs in linear time. They cannot
be passed on as they are, because RE2 reads the same text differently: its \w is only ASCII, for example.
"""

import sys
import time
from array import array
from dataclasses import dataclass, field
from functools import cache, lru_cache

import regex

MAX_CPU_SECONDS = 1.0  # for a search that has to backtrack

_MAX_RE2_BYTES = 64 << 20

# One element of a pattern. A "set" matches one character out of several, as ., \d and [a-z] do.
_TOKEN = regex.compile(
    r"""
      (?P<flags> \A\(\?(?P<on>[ims]+)\) )
    | (?P<group> \((?![?*]) | \(\?P?<\w+> | \(\?(?P<on>[ims]*)(?:-(?P<off>[ims]+))?: )
    | (?P<atomic> \(\?> )
    | (?P<lookaround> \(\?<?[=!] )
    | (?P<close> \) )
    | (?P<or> \| )
    | (?P<repeat> (?:(?P<sign>[*+?]) | \{(?!\})(?P<min>[0-9]*)(?P<range>,(?P<max>[0-9]*))?\}) [?+]? )
    | (?P<anchor> [$^] | \\[AZzbB] )
    | (?P<backreference> \\[1-9](?![0-9]) | \(\?P=\w+\) )
    | (?P<set>
          \. | \\[dDsSwWafnrtv] | \\x\w{2} | \\u\w{4} | \\U\w{8} | \\[pPN]\{[\w\ =^-]+\}
        | \[\^?+\]?+ (?:\[:\w+:\] | \\. | (?!\[:)[^]\\])*+ \]
      )
    | (?P<literal> \\\W | [^[(\\{] | \{(?![deis0-9<=,+]+[:}]) )  # not {e<=1}, which allows typing errors
    """,
    regex.VERBOSE | regex.DOTALL,
)


class Pattern:
    """A pattern in the syntax of `regex`, in which `.` also matches a line break, unless `dotall` is off.

    If RE2 can express the pattern, `is_linear` is true and RE2 decides alone. Otherwise RE2 rules out the
    texts that it can, and `regex` searches the rest under a time limit.
    """

    def __init__(self, source: str, dotall: bool = True) -> None:
        import re2  # This native library is imported late, because few runs need it.

        self._backtracking = regex.compile(source, regex.DOTALL if dotall else 0)
        options = re2.Options()
        options.log_errors = False
        options.max_mem = _MAX_RE2_BYTES
        try:
            translation, self.is_linear = _to_re2(source, dotall)
            self._linear = re2.compile(translation.encode(), options)
        except (_Untranslatable, re2.error):
            self._linear = None
            self.is_linear = False

    def found_in(self, text: str) -> bool:
        """Return whether the text has a match. Raise `TimeoutError` after `MAX_CPU_SECONDS` of searching."""
        if self._linear and not self._linear.search(text.encode(errors="surrogatepass")):
            return False
        if self.is_linear:
            return True

        # The timeout of `regex` counts the CPU time of all threads. If other threads used it up, the search
        # starts again with a longer timeout.
        timeout = 1.25 * MAX_CPU_SECONDS
        while True:
            started = time.thread_time()
            try:
                found = bool(self._backtracking.search(text, timeout=timeout, concurrent=True))
            except TimeoutError:
                found = None
            if time.thread_time() - started >= MAX_CPU_SECONDS:
                raise TimeoutError
            if found is not None:
                return found
            timeout *= 2


class _Untranslatable(Exception):
    """The pattern uses syntax that the translator does not know."""


@dataclass
class _Group:
    """A group that is being translated."""

    flags: set[str]
    is_lookaround: bool = False
    parts: list[str] = field(default_factory=list)


def _to_re2(source: str, dotall: bool) -> tuple[str, bool]:
    """Translate a valid pattern for RE2, and return whether the translation is exact.

    An inexact translation leaves out what RE2 lacks, so it matches every text that the source does and more.
    """
    open_groups = [_Group({"s"} if dotall else set())]
    is_exact = True
    position = 0
    while position < len(source):
        token = _TOKEN.match(source, position)
        if not token:
            raise _Untranslatable
        position = token.end()
        group = open_groups[-1]
        if token["flags"]:
            group.flags.update(token["on"])
        elif token["group"]:
            flags = group.flags.union(token["on"] or "").difference(token["off"] or "")
            open_groups.append(_Group(flags))
        elif token["atomic"] or token["lookaround"]:
            open_groups.append(_Group(set(group.flags), is_lookaround=bool(token["lookaround"])))
            is_exact = False
        elif token["close"]:
            open_groups.pop()
            inside = "" if group.is_lookaround else "".join(group.parts)
            open_groups[-1].parts.append(f"(?:{inside})")
        else:
            rest = source[position:]
            ends_pattern = not rest.strip(")") or (len(open_groups) == 1 and rest.startswith("|"))
            part, is_part_exact = _translate_token(token, group.flags, ends_pattern)
            group.parts.append(part)
            is_exact = is_exact and is_part_exact
    return "".join(open_groups[0].parts), is_exact


def _translate_token(token: "regex.Match[str]", flags: set[str], ends_pattern: bool) -> tuple[str, bool]:
    """Translate a token that is not a group's bracket, and return whether the translation is exact."""
    text = token[0]
    if token["or"]:
        return text, True
    if token["repeat"]:
        is_possessive = len(text) > 1 and text.endswith("+")
        if token["sign"]:
            return token["sign"], not is_possessive
        bounds = str(int(token["min"] or 0))  # RE2 reads neither {,2} nor {01}.
        if token["range"]:
            bounds += f",{int(token['max'])}" if token["max"] else ","
        return f"{{{bounds}}}", not is_possessive
    if token["anchor"]:
        return _translate_anchor(text, "m" in flags, ends_pattern)
    if token["backreference"]:
        return "(?:(?s:.)*)", False  # any text
    if token["literal"]:
        if "i" not in flags:
            return rf"\x{{{ord(text[-1]):x}}}", True
        text = regex.escape(text[-1])
    return _character_class(f"(?{''.join(sorted(flags))}:{text})"), True


def _translate_anchor(anchor: str, multiline: bool, ends_pattern: bool) -> tuple[str, bool]:
    if anchor in (r"\b", r"\B"):  # RE2's word boundaries know only ASCII letters.
        return "(?:)", False
    if anchor in ("^", "$") and multiline:
        return f"(?m:{anchor})", True
    if anchor == "$":  # Python's $ also matches before a final line break.
        return (r"(?:\n?\z)", True) if ends_pattern else ("(?m:$)", False)
    if anchor in ("^", r"\A"):
        return r"(?:\A)", True
    return r"(?:\z)", True


@lru_cache(256)
def _character_class(one_character: str) -> str:
    """List the code points that `regex` matches with this pattern, so both engines agree about Unicode."""
    runs = regex.finditer(one_character + "+", _every_character())
    ranges = "".join(rf"\x{{{run.start():x}}}-\x{{{run.end() - 1:x}}}" for run in runs)
    return f"[{ranges}]" if ranges else r"[^\x00-\x{10ffff}]"


@cache
def _every_character() -> str:
    """Return a string in which each character's index is its code point."""
    return array("I", range(sys.maxunicode + 1)).tobytes().decode("utf-32", errors="surrogatepass")
