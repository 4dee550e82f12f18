r"""From the syntax of `regex` to RE2's, in which the same text means less: its \w is ASCII, for one."""

import sys
from array import array
from dataclasses import dataclass, field
from functools import cache, lru_cache

import regex

_TOKEN = regex.compile(
    r"""
      (?P<flags> \A\(\?(?P<on>[ims]+)\) )
    | (?P<group> \((?![?*]) | \(\?P?<\w+> | \(\?(?P<on>[ims]*)(?:-(?P<off>[ims]+))?: )
    | (?P<atomic> \(\?> )
    | (?P<lookaround> \(\?<?[=!] )
    | (?P<close> \) )
    | (?P<or> \| )
    | (?P<repeat> (?:(?P<sign>[*+?]) | \{(?!\})(?P<least>[0-9]*)(?P<range>,(?P<most>[0-9]*))?\}) [?+]? )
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
_ANYTHING = "(?:(?s:.)*)"


class Untranslatable(Exception):
    pass


@dataclass
class _Group:
    flags: set[str]
    kept: bool = True
    parts: list[str] = field(default_factory=list)


def to_re2(source: str) -> tuple[str, bool]:
    """A valid pattern, with `.` matching line breaks, for RE2; and whether the two find the same texts.

    If not, what RE2 lacks has been left out, so it finds those texts and more.
    """
    groups, exact, position = [_Group({"s"})], True, 0
    while position < len(source):
        if not (token := _TOKEN.match(source, position)):
            raise Untranslatable
        group, position = groups[-1], token.end()
        if token["flags"]:
            group.flags.update(token["on"])
        elif token["group"] or token["atomic"] or token["lookaround"]:
            flags = group.flags.union(token["on"] or "").difference(token["off"] or "")
            groups.append(_Group(flags, kept=not token["lookaround"]))
            exact &= bool(token["group"])
        elif token["close"]:
            groups.pop()
            groups[-1].parts.append(f"(?:{''.join(group.parts) if group.kept else ''})")
        else:
            rest = source[position:]
            is_last = not rest.strip(")") or (len(groups) == 1 and rest.startswith("|"))
            part, same = _part(token, group.flags, is_last)
            group.parts.append(part)
            exact &= same
    return "".join(groups[0].parts), exact


def _part(token: "regex.Match[str]", flags: set[str], is_last: bool) -> tuple[str, bool]:
    text = token[0]
    if token["or"]:
        return text, True
    if token["repeat"]:
        most = "," + (token["most"] and str(int(token["most"]))) if token["range"] else ""
        is_possessive = text[1:].endswith("+")
        return token["sign"] or f"{{{int(token['least'] or 0)}{most}}}", not is_possessive
    if token["anchor"]:
        return _anchor(text, "m" in flags, is_last)
    if token["backreference"]:
        return _ANYTHING, False
    if token["literal"]:
        if "i" not in flags:
            return rf"\x{{{ord(text[-1]):x}}}", True
        text = regex.escape(text[-1])
    return _as_ranges(f"(?{''.join(sorted(flags))}:{text})"), True


def _anchor(text: str, multiline: bool, is_last: bool) -> tuple[str, bool]:
    if text in (r"\b", r"\B"):  # RE2's know only ASCII's letters
        return "(?:)", False
    if text == "$" and not multiline:  # Python's also matches before a final line break
        return (r"(?:\n?\z)", True) if is_last else ("(?m:$)", False)
    if text in ("^", "$") and multiline:
        return f"(?m:{text})", True
    return r"(?:\A)" if text in ("^", r"\A") else r"(?:\z)", True


@lru_cache(256)
def _as_ranges(one_character: str) -> str:
    """The characters that `regex` itself matches, so that the two cannot disagree about Unicode."""
    runs = regex.finditer(one_character + "+", _every_character())
    ranges = "".join(rf"\x{{{run.start():x}}}-\x{{{run.end() - 1:x}}}" for run in runs)
    return f"[{ranges}]" if ranges else r"[^\x00-\x{10ffff}]"


@cache
def _every_character() -> str:
    return array("I", range(sys.maxunicode + 1)).tobytes().decode("utf-32", errors="surrogatepass")
