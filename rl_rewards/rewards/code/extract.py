"""Finding the program in a reply.

The program is the last fenced block that defines what the tests call or, for a script, that reads input and
prints. A block that only quotes an earlier one, or has only signatures, does not count. A reply with no fence
is taken whole. A reply may also be a body that continues the prompt's function, as in HumanEval.

A reply is searched only with regular expressions. It is never parsed as Python outside the sandbox.
"""

import re
import textwrap
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache

from rl_rewards.core.sample import Sample
from rl_rewards.rewards.code.prompt_code import survive_failures
from rl_rewards.rewards.code.text import Block, count_defined, dedent, fenced_blocks

_ANSWER_TAG = re.compile(r"^<(?:answer|code|solution)>|</(?:answer|code|solution)>$", re.MULTILINE)
# Matches "input()", "sys.stdin.read()" and "open(0)", but not prose such as "input: 3" or "the input is".
_READS_INPUT = re.compile(r"\b(?:input|stdin|fileinput|open ?\( ?0|os\.read)\b(?![ \t]*[:\w])")
_PRINTS = re.compile(r"\b(?:print ?\(|stdout\b)")
_RETURNS = re.compile(r"(?:^|[ \t:])(?:return|yield)\b", re.MULTILINE)
_PLACEHOLDER = re.compile(r"\.\.\.|pass")
# Matches a signature, with or without its colon, a decorator and an import.
_DECLARATION = re.compile(r"(?:async )?(?:def|class) (?:.*:|[^:]*)$|@|import |from ")
_DOCSTRING = re.compile(r'''^[ \t]*("""|\'\'\')(?s:.*?)\1''', re.MULTILINE)
_MAX_BLOCKS = 100  # Only this many of a reply's last blocks are compared with each other.
_LANGUAGE_ALIASES = {
    "python": ("py", "python3", "py3", "python2", "pypy", "pypy3"),
    "cpp": ("c++", "cc", "cxx"),
    "csharp": ("cs", "c#"),
    "nodejs": ("js", "javascript"),
    "typescript": ("ts",),
    "go": ("golang",),
    "rust": ("rs",),
    "bash": ("sh", "shell"),
}


def find_program(sample: Sample, language: str, tested_names: Collection[str], stub: str) -> str:
    """Return the program in the sample's reply. A script has no `tested_names`."""
    reply = _reply_text(sample)
    language_names = (language, *_LANGUAGE_ALIASES.get(language, ()))
    blocks: list[str] = []  # The blocks that are labelled with the language, or not labelled at all.
    labelled = []
    for block in [*_block_before_stray_fence(reply), *fenced_blocks(reply)][-_MAX_BLOCKS:]:
        is_interactive_session = block.code.lstrip().startswith(">>>")
        if (
            is_interactive_session
            or not block.code.strip()
            or _is_quotation(block.code, blocks, tested_names)
        ):
            continue
        if block.language in language_names:
            labelled.append(block.code)
        if block.language in language_names or not block.language:
            blocks.append(block.code)
    # Without a block, the program is the text in the last pair of answer tags, or else the whole reply.
    pieces = _ANSWER_TAG.split(reply)
    unfenced = pieces[-2] if len(pieces) > 2 else reply

    if language == "python" and tested_names:
        return _find_functions(blocks, unfenced, tested_names, stub)
    preferred = labelled or blocks or [unfenced]
    if language != "python":
        return _last_match(preferred, lambda code: "main" in code) or preferred[-1]
    script = (
        _last_match(labelled or blocks, lambda code: _READS_INPUT.search(code) and _PRINTS.search(code))
        or _last_match(labelled, _READS_INPUT.search)
        or _last_match(blocks, _READS_INPUT.search)
        or _last_match(blocks, _PRINTS.search)
        or preferred[-1]
    )
    return dedent(script)


def _reply_text(sample: Sample) -> str:
    """Return the reply's final text, with its first indent, and with the prompt's fence if one is open."""
    reply = sample.final_text
    if reply:
        # `final_text` is stripped, but a function's body needs the indent of its first line.
        text_before = sample.text.rpartition(reply)[0]
        indent = text_before.rpartition("\n")[2]
        if indent.isspace() and indent != " ":
            reply = indent + reply
    reply = reply.replace("\r\n", "\n")
    prompt = sample.question + (sample.prefill or "")
    if _has_unpaired_fence(prompt) and _has_unpaired_fence(reply) and not reply.lstrip().startswith("```"):
        return f"```\n{reply}"  # The reply's first fence closes the block that the prompt opened.
    return reply


def _find_functions(blocks: list[str], unfenced: str, tested_names: Collection[str], stub: str) -> str:
    """Return the code that defines the tested names, or else the prompt's code with the reply as its body."""
    blocks = [code for code in blocks if not _is_outline(code)] or blocks
    best_count = max((count_defined(code, tested_names) for code in blocks), default=0)
    if best_count:
        best = _last_match(blocks, lambda code: count_defined(code, tested_names) == best_count)
        return dedent(best)

    if count_defined(unfenced, tested_names):  # Any fences in the reply are inside its docstrings.
        program = dedent(unfenced).lstrip("\n")
        starts_with_body = program[0].isspace() and count_defined(stub, tested_names)
        return _append_body(stub, unfenced) if starts_with_body else program

    body = unfenced
    if blocks:
        body = _last_match(blocks, _RETURNS.search) or blocks[-1]
    if stub and body.strip():
        return _append_body(stub, body)
    return dedent(body)


def _append_body(stub: str, body: str) -> str:
    """Return the prompt's code followed by the body of its last function, indented to fit."""
    body = body.strip("\n")
    if re.search(r"^[ \t]+return\b.*\s*\Z", stub, re.MULTILINE):
        return dedent(body)  # The prompt's function is finished, and must not pass in the reply's place.
    if not body[0].isspace():
        if re.match(r"(?:def|class) ", body):
            return body  # This is a whole program that uses the wrong names.
        def_indents = re.findall(r"^([ \t]*)def ", stub, re.MULTILINE)
        indent = def_indents[-1] if def_indents else ""
        indent += "    "
        # If the reply was stripped, only its first line lacks the indent. The second line shows that.
        first_line, _, rest = body.partition("\n")
        second_indent = f"{indent} " if first_line.rstrip().endswith(":") else indent
        was_stripped = rest.lstrip("\n").startswith(second_indent)
        body = indent + body if was_stripped else textwrap.indent(body, indent)
    return f"{survive_failures(stub).rstrip()}\n{body}\n"


def _last_match(blocks: list[str], test: Callable[[str], object]) -> str:
    """Return the last block that passes the test, or an empty string."""
    return next(filter(test, reversed(blocks)), "")


def _is_quotation(code: str, earlier_blocks: list[str], tested_names: Collection[str]) -> bool:
    """Tell whether a block only repeats a part of an earlier one, as an explanation does."""
    pieces = _statements(code).split("...", _MAX_BLOCKS)  # A quotation may leave lines out.
    for earlier in earlier_blocks:
        text, position = f"\n{_statements(earlier)}\n", 0
        for piece in pieces:
            if (position := text.find(f"\n{piece.strip()}\n" if piece.strip() else "", position)) < 0:
                break
        else:
            rest = earlier.strip().removeprefix(code.strip())
            # The same functions without the example that followed them are a final version.
            drops_example = (
                tested_names and rest != earlier.strip() and re.match(r"(?:[ \t]*\n)+(?!def |class )\S", rest)
            )
            if _statements(earlier) != _statements(code) and not drops_example:
                return True
    return False


def _is_outline(code: str) -> bool:
    """Tell whether a block has signatures, but no statement that does anything."""
    lines = _statements(_DOCSTRING.sub("", code)).splitlines()
    bodies = (re.sub(r": ?(?:\.\.\.|pass)$", ":", line) for line in lines if not _PLACEHOLDER.fullmatch(line))
    return all(map(_DECLARATION.match, bodies))


@lru_cache(_MAX_BLOCKS)
def _statements(code: str) -> str:
    """Return the lines without their indents and comments, for comparing blocks."""
    lines = (line.partition("#")[0].strip() for line in code.split("\n"))
    return "\n".join(filter(None, lines))


def _block_before_stray_fence(reply: str) -> Iterator[Block]:
    """Yield the text before a first, bare and unpaired fence. The chat template may have opened a block."""
    before, fence, _ = f"{reply}\n".partition("\n```\n")
    if fence and "```" not in before and _has_unpaired_fence(reply):
        yield Block("", before)


def _has_unpaired_fence(text: str) -> bool:
    return text.count("```") % 2 == 1
