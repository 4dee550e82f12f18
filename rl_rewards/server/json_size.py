"""How much memory some JSON would take, told without parsing it: `[],` grows 25 times."""

from collections.abc import Iterator

_CHUNK = 1 << 18

# Bytes for each, beside the text itself. A list counts double, since the garbage collector is slow over them.
_A_VALUE, _A_STRING, _A_CONTAINER = 32, 60, 200


def outgrows(body: bytes | bytearray, limit: int) -> bool:
    """It stops as soon as it knows, and lets other threads run meanwhile."""
    size, quotes = 0, 0
    for chunk in _without_escapes(body):
        pieces = chunk.split(b'"')
        between_strings = b"".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
        size += _A_VALUE * between_strings.count(b",")
        size += _A_CONTAINER * (between_strings.count(b"[") + between_strings.count(b"{"))
        if size + _A_STRING * (quotes // 2) > limit:
            return True
    return False


def _without_escapes(body: bytes | bytearray) -> Iterator[bytes]:
    """In chunks, in which each quote starts or ends a string."""
    cut_escape = b""
    for start in range(0, len(body), _CHUNK):
        chunk = (cut_escape + body[start : start + _CHUNK]).replace(b"\\\\", b"")
        cut_escape = b"\\" if chunk.endswith(b"\\") else b""
        yield chunk.replace(b'\\"', b"")
