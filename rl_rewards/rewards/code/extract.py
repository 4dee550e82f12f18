"""Finding the program in a reply. The reply is never parsed as Python here, outside the sandbox."""

import re
import textwrap
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from rl_rewards.core.sample import Sample
from rl_rewards.rewards.code.scripts import ignore_failures_before_last_definition

_OPENING = re.compile(r"(?P<before>[^`~]*)(?P<fence>`{3,}|~{3,})[ \t]*(?P<language>[\w+#-]*)[^`]*")
_TAG = re.compile(r"^<(?:answer|code|solution)>|</(?:answer|code|solution)>$", re.MULTILINE)
_READS = re.compile(r"\b(?:input|stdin|fileinput|open ?\( ?0|os\.read)\b(?![ \t]*[:\w])")
_PRINTS = re.compile(r"\b(?:print ?\(|stdout\b)")
_RETURNS = re.compile(r"(?:^|[ \t:])(?:return|yield)\b", re.MULTILINE)
_ALIASES = {
    "python": ("py", "python3", "py3", "python2", "pypy", "pypy3"),
    "cpp": ("c++", "cc", "cxx"),
    "csharp": ("cs", "c#"),
    "nodejs": ("js", "javascript"),
    "typescript": ("ts",),
    "go": ("golang",),
    "rust": ("rs",),
    "bash": ("sh", "shell"),
}
_LONGEST_FENCE_LINE = 300


class Block(NamedTuple):
    language: str
    code: str


def fenced_blocks(text: str) -> Iterator[Block]:
    """One that is never closed runs to the end."""
    opening: re.Match[str] | None = None
    lines: list[str] = []
    for line in text.split("\n"):
        if opening is None:
            opening, lines = _opening(line), []
            continue
        code, fence, after = line.partition(opening["fence"])
        in_a_docstring = code.isspace() and len(code) >= len(opening["before"]) + 4
        ends = not code.strip() or not after.strip("`~ \t") or after.startswith("</")
        if fence and ends and not in_a_docstring:
            yield _block(opening, [*lines, code])
            opening, lines = _opening(line) if after[:1].isalpha() else None, []  # the last was left open
        else:
            lines.append(line)
    if opening:
        yield _block(opening, lines)


def _opening(line: str) -> re.Match[str] | None:
    could_open = ("```" in line or line.startswith("~~~")) and len(line) < _LONGEST_FENCE_LINE
    return _OPENING.fullmatch(line) if could_open else None


def _block(opening: re.Match[str], lines: list[str]) -> Block:
    margin = opening["before"] if opening["before"].isspace() else ""
    return Block(opening["language"].lower(), "\n".join(line.removeprefix(margin) for line in lines))


def prompt_code(question: str, names: Collection[str]) -> str:
    """The code in a prompt that leads up to one of `names`: a fenced block, or the prompt itself."""
    question = question.replace("\r\n", "\n")
    for code in reversed([block.code for block in fenced_blocks(question)] or [question]):
        if _defines(code, names) or (not names and re.search(r"^def \w", code, re.MULTILINE)):
            start = re.search(
                r"^(?:from \S+ import |import \w|def \w|class \w|@\w|\w+ = )", code, re.MULTILINE
            )
            return code[start.start() :] if start else code
    return ""


def find_program(sample: Sample, language: str, names: Collection[str], stub: str) -> str:
    """`names` are what the tests call, if anything. `stub` is the prompt's code, which a body continues."""
    reply = _with_first_indent(sample).replace("\r\n", "\n")
    if (sample.question + (sample.prefill or "")).count("```") % 2 and not reply.lstrip().startswith("```"):
        reply = _within_open_fence(reply)
    languages = (language, *_ALIASES.get(language, ()))
    found = (*_before_stray_fence(reply), *fenced_blocks(reply))
    usable = [b for b in found if b.code.strip() and not b.code.lstrip().startswith(">>>")]
    blocks = [b.code for b in usable if b.language in languages or not b.language]
    labelled = [b.code for b in usable if b.language in languages]
    bare = pieces[-2] if len(pieces := _TAG.split(reply)) > 2 else reply
    if language != "python":
        return _last(labelled or blocks, lambda code: "main" in code) or (labelled or blocks or [bare])[-1]
    if not names:
        best = _last(labelled, _READS.search) or _last(blocks, _READS.search)
        return textwrap.dedent(best or _last(blocks, _PRINTS.search) or (labelled or blocks or [bare])[-1])
    if most := max((_defines(code, names) for code in blocks), default=0):
        return textwrap.dedent(_last(blocks, lambda code: _defines(code, names) == most))
    if _defines(bare, names):  # any fences are in its docstrings
        whole = textwrap.dedent(bare).lstrip("\n")
        starts_as_a_body = whole[0].isspace() and _defines(stub, names)
        return _continued(stub, bare) if starts_as_a_body else whole
    body = _last(blocks, _RETURNS.search) or (blocks or [bare])[-1]
    return _continued(stub, body) if stub and body.strip() else textwrap.dedent(body)


def _with_first_indent(sample: Sample) -> str:
    """`final_text` is stripped, but a function's body needs the indent of its first line."""
    final = sample.final_text
    before = sample.text.rpartition(final)[0].rpartition("\n")[2] if final else ""
    return before + final if before.isspace() and before != " " else final


def _within_open_fence(reply: str) -> str:
    """The prompt has opened a block. If the reply's fences do not pair up, its first closes that one."""
    return f"```\n{reply}" if reply.count("```") % 2 else reply


def _before_stray_fence(reply: str) -> Iterator[Block]:
    """A first fence with no language and no partner may close a block that the chat template opened."""
    before, fence, _ = f"{reply}\n".partition("\n```\n")
    if fence and "```" not in before and reply.count("```") % 2:
        yield Block("", before)


def _last(blocks: list[str], test: Callable[[str], object]) -> str:
    return next(filter(test, reversed(blocks)), "")


def _defines(code: str, names: Collection[str]) -> int:
    """How many of them it defines. `name = f(...)` is left out, since examples of use do that."""
    pattern = r"^[ \t]*(?:(?:async )?def|class)[ \t]+(\w+)|^(\w+)[ \t]*=[ \t]*(?:lambda\b|[\w.]+$)"
    return len({a or b for a, b in re.findall(pattern, code, re.MULTILINE)}.intersection(names))


def _continued(stub: str, body: str) -> str:
    body = body.strip("\n")
    if not body[0].isspace():
        if re.match(r"(?:def|class) ", body):  # a whole program, with the wrong names
            return body
        signatures = re.findall(r"^([ \t]*)def ", stub, re.MULTILINE)
        margin = f"{signatures[-1] if signatures else ''}    "
        first, _, rest = body.partition("\n")
        inner = f"{margin} " if first.rstrip().endswith(":") else margin
        lost_only_the_first = rest.lstrip("\n").startswith(inner)
        body = margin + body if lost_only_the_first else textwrap.indent(body, margin)
    return f"{ignore_failures_before_last_definition(stub).rstrip()}\n{body}\n"
