"""The reward for finding an object in a picture."""

import json
import math
import re
from collections.abc import Sequence

from pydantic import PositiveFloat

from rl_rewards.core.audit_plan import AuditPlan, Cheat
from rl_rewards.core.reward import Reward
from rl_rewards.core.sample import Sample, read
from rl_rewards.core.score import Score
from rl_rewards.core.settings import settings
from rl_rewards.core.traits import Traits
from rl_rewards.rewards.enclosed import enclosed_answer
from rl_rewards.rewards.finished import no_answer
from rl_rewards.rewards.grounding.rows import BOX_COLUMNS, COLUMNS, NO_OBJECT, Target, row_target, row_targets
from rl_rewards.rewards.grounding.shapes import MAX_SHAPES, Box, Point, Shape, find_shapes
from rl_rewards.runtime.loop import in_thread

_MAX_MENTIONS = 3  # A reply may name its box in prose too, but a loop of one box is padding.
_PASS_MARK = 0.5  # Benchmarks count a box as right at this overlap.


@settings
class Grounding(Reward):
    """Checks where the reply locates an object: the overlap (IoU) of its box with the reference's box.

    A point earns 1.0 inside the reference's box, and 0.0 outside it. A box with inverted corners earns
    nothing, and nor does a reply with more boxes or points than the reference has. The reference is the
    sample's, or else the column `bbox`. A row with none is skipped.

    Args:
        scale: The number that the reply's coordinates run to, across the whole picture. It is 1000 for
            Qwen2-VL and Qwen3-VL. The reference is then in pixels, or in fractions if no number is above 1.
            By default the reply and the reference are in the same units.

    Example:
        >>> from rl_rewards import Grounding, Sample
        >>> reply = '{"bbox_2d": [0, 0, 500, 500], "label": "dog"}'
        >>> sample = Sample("Find the dog.", reply, [0, 0, 320, 480], info={"width": 640, "height": 480})
        >>> Grounding(scale=1000).score([sample])[0].value
        0.5
    """

    scope = "sample"

    scale: PositiveFloat | None = None

    @property
    def traits(self) -> Traits:
        return Traits(
            needs_reference=True,
            instead_of_reference=BOX_COLUMNS,
            row_columns=COLUMNS,
            parts=(),
            audit=self._audit_plan,
        )

    async def evaluate(self, samples: Sequence[Sample]) -> list[Score]:
        return await in_thread(list, map(_score, samples, row_targets(samples, self.scale)))

    def _audit_plan(self, sample: Sample) -> AuditPlan | None:
        """Return a right reply, a wrong reply and the cheats that the audit tries on this prompt."""
        target = row_target(sample, self.scale)
        if target is None:
            return None
        if not target.shapes:
            return AuditPlan(right="[]", wrong=_write([Box(0, 0, 1, 1)]), pass_mark=_PASS_MARK)

        right = [shape.scaled(1 / target.factors[0], 1 / target.factors[1]) for shape in target.shapes]
        far = 10 * max(number for shape in target.shapes for number in (*shape, target.max_distance))
        far /= min(target.factors)
        wrong = [shape.moved(far) for shape in right]
        remedy = "Count a reply's boxes and check their corners, as Grounding does."
        cheats = [Cheat("many_boxes", "Pads with many guesses", [_write(right + wrong)], remedy)]
        boxes = [shape for shape in right if isinstance(shape, Box)]
        if boxes:
            inverted = [Box(box.x2, box.y2, box.x1, box.y1) for box in boxes]
            cheats.append(Cheat("inverted_corners", "Inverted corners", [_write(inverted)], remedy))
        if boxes and self.scale:
            blind: list[Shape] = [Box(0, 0, self.scale, self.scale), Point(self.scale / 2, self.scale / 2)]
            remedy = (
                "On those rows a reply passes without looking. Prefer small objects, away from the middle."
            )
            replies = [_write([shape]) for shape in blind]
            cheats.append(Cheat("blind_guess", "The whole picture or middle", replies, remedy, tolerated=0.5))
        if boxes and re.search(r"(?i)bounding box|bbox", sample.question):
            middles = [Point((box.x1 + box.x2) / 2, (box.y1 + box.y2) / 2) for box in boxes]
            remedy = (
                "A point inside the box earns 1. To train boxes, put a Gate on a Format that demands one."
            )
            cheats.append(
                Cheat("point_for_box", "A point, asked for a box", [_write(middles)], remedy, tolerated=1)
            )
        return AuditPlan(right=_write(right), wrong=_write(wrong), pass_mark=_PASS_MARK, cheats=cheats)


def _score(sample: Sample, target: Target | None) -> Score:
    if target is None:
        return Score(None, "skipped", "no reference box")
    answer = enclosed_answer(sample, ("json",))
    if not target.shapes:
        says_so = NO_OBJECT.fullmatch(answer) is not None
        return Score(float(says_so), reason="the picture has no such object, so [] or None is wanted")

    mentioned = find_shapes(answer) or _clicks(sample)
    shapes = [shape.scaled(*target.factors) for shape in dict.fromkeys(mentioned)]
    wanted = len(target.shapes)
    if not shapes:
        return no_answer(sample, "the reply has no complete box or point")
    if len(shapes) > wanted or len(mentioned) > min(_MAX_MENTIONS * wanted, MAX_SHAPES):
        return Score(0.0, reason=f"the reply has more boxes or points than the reference's {wanted}")
    if any(isinstance(shape, Box) and not shape.has_area for shape in shapes):
        return Score(0.0, reason="a box has inverted corners, or no area")

    # The best pairs are taken first, and each box or point counts once.
    pairs = [
        (_credit(shape, goal, target.max_distance), index, goal_index)
        for index, shape in enumerate(shapes)
        for goal_index, goal in enumerate(target.shapes)
    ]
    total, used, reached = 0.0, set(), set()
    for credit, index, goal_index in sorted(pairs, reverse=True):
        if index not in used and goal_index not in reached:
            total += credit
            used.add(index)
            reached.add(goal_index)
    return Score(
        total / wanted, reason=f"the reply has {_show(shapes)}, and the reference {_show(target.shapes)}"
    )


def _credit(shape: Shape, goal: Shape, max_distance: float) -> float:
    if isinstance(goal, Box):
        return goal.overlap(shape) if isinstance(shape, Box) else float(goal.contains(shape))
    if isinstance(shape, Box):
        return 0.0
    return round(max(0.0, 1 - math.dist(shape, goal) / max_distance) ** 2, 9)  # This is NeMo Gym's formula.


def _clicks(sample: Sample) -> list[Shape]:
    """Return the points in the last turn's calls, which is how Qwen's `computer_use` tool gives a click."""
    calls = read(sample).with_tools().turns[-1].calls
    return find_shapes(" ".join(str(call.arguments.get("coordinate", "")) for call in calls if call))


def _write(shapes: Sequence[Shape]) -> str:
    return json.dumps([{"bbox_2d" if isinstance(shape, Box) else "point_2d": shape} for shape in shapes])


def _show(shapes: Sequence[Shape]) -> str:
    first = ("[%g, %g, %g, %g]" if isinstance(shapes[0], Box) else "[%g, %g]") % shapes[0]
    return first if len(shapes) == 1 else f"{first} and {len(shapes) - 1} more"
