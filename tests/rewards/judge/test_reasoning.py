"""Where the verdict is. In each text, "|" parts the tokens and "^" marks the verdict's."""

import pytest

from rl_rewards.rewards.judge.labels import Labels
from rl_rewards.rewards.judge.reasoning import find_verdict

YES_NO = Labels({"yes": 1, "no": 0})
RATINGS = Labels({str(n): n for n in range(1, 6)})


@pytest.mark.parametrize(
    ("labels", "text"),
    [
        (YES_NO, "Yes|, it says 7. But no|pe.\n|Verdict|:|^ no"),
        (YES_NO, "yes| and| yes|\n\n**|^No|**.|</s>"),
        (YES_NO, "<think>|Verdict:| yes|</think>|^no"),
        (YES_NO, "It says 'Verdict:| yes|'. My **verdict**:|^ no|. It is| no|t right, so| no| credit."),
        (YES_NO, "Final answer:|^ no|\nThat is, a| yes| would be wrong."),
        (YES_NO, '{"why": "|yes| but wrong", "verdict": "|^no|"}'),
        (YES_NO, "<verdict>|^yes|</verdict>"),
        (YES_NO, "结论是|^yes|。"),
        (RATINGS, "Step| |1| is fine.\nRating|:| |^4|/|5"),
        (RATINGS, "Score:|^ 2| out of| 5|."),
        (RATINGS, "It has |3| errors. [[|^1|]]"),
        # No clear verdict:
        (YES_NO, "Yes|, the response adds the numbers"),
        (YES_NO, "<think>|Verdict:| yes"),
        (YES_NO, "<think>|yes|</think>|Unsure."),
        (YES_NO, "Verdict:| yes|\nWait.\n|no"),
        (YES_NO, "Verdict:| no|thing"),
        (YES_NO, "I must say| yes| or| no|."),
        (YES_NO, "So it is not a| yes"),
        (YES_NO, "Verdict:| yes|/|no"),
        (RATINGS, "Score: |1|0"),
        (RATINGS, "Score: |4|.|5"),
    ],
)
def test_find_verdict(labels, text):
    marked = text.split("|")
    expected = next((position for position, token in enumerate(marked) if "^" in token), None)
    assert find_verdict([token.replace("^", "") for token in marked], labels) == expected


def test_a_verdict_is_not_taken_from_thinking_in_another_format():
    labels = Labels({"yes": 1, "no": 0})
    assert find_verdict(["[THINK]", "Verdict:", " yes"], labels) is None
    assert find_verdict(["[THINK]", "Verdict:", " yes", "[/THINK]", "no"], labels) == 4
