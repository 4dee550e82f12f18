"""The audit's page."""

from collections.abc import Sequence

from rl_rewards.diagnostics.audit import plots
from rl_rewards.diagnostics.audit.completions import labelled, split_by_label
from rl_rewards.diagnostics.audit.result import Result
from rl_rewards.diagnostics.audit.trials import Trial
from rl_rewards.diagnostics.pages.render import render


def audit_page(result: Result, trials: Sequence[Trial]) -> str:
    right, wrong = split_by_label(labelled(trials))
    return render("audit.html", audit=result, right=right, wrong=wrong, plots=plots)
