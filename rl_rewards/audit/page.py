"""The audit's page."""

from collections.abc import Sequence

from rl_rewards.audit import plots
from rl_rewards.audit.completions import labelled, split_by_label
from rl_rewards.audit.result import Result
from rl_rewards.audit.trials import Trial
from rl_rewards.pages.html import render


def audit_page(result: Result, trials: Sequence[Trial]) -> str:
    right, wrong = split_by_label(labelled(trials))
    return render("audit.html", audit=result, right=right, wrong=wrong, plots=plots)
