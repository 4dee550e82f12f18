"""Decides which tokens of an over-long input a reward model reads."""

# A prompt is cut only if it would leave the reply less than this part of the input.
_MIN_REPLY_SHARE = 1 / 4


def kept_positions(prompt_length: int, reply_length: int, limit: int) -> list[int]:
    """Return at most `limit` positions in a prompt and the reply that follows it.

    The reply loses its middle, so that no reply is long enough to push its question out.
    """
    min_reply_room = max(int(limit * _MIN_REPLY_SHARE), 1)
    reply_room = min(reply_length, max(limit - prompt_length, min_reply_room))
    prompt_room = min(prompt_length, limit - reply_room)
    prompt = range(prompt_length)
    reply = range(prompt_length, prompt_length + reply_length)
    return _both_ends(prompt, prompt_room) + _both_ends(reply, reply_room)


def _both_ends(positions: range, count: int) -> list[int]:
    """An odd count favours the end, where the head is read."""
    from_start = count // 2
    from_end = count - from_start
    return [*positions[:from_start], *positions[len(positions) - from_end :]]
