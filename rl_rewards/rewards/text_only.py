"""The check that a reward which reads only text is given no pictures."""

from collections.abc import Sequence

from rl_rewards.core.sample import Sample
from rl_rewards.errors import UsageError


def refuse_images(name: str, samples: Sequence[Sample]) -> None:
    if any(sample.images for sample in samples):
        raise UsageError(
            f"'{name}' reads only text, so it would score these samples without seeing their images. "
            "Use a reward that sees them. If the text is enough, as when a reference says what the "
            "pictures show, set images=False."
        )
