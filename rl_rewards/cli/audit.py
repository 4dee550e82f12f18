"""`rl-rewards audit`: try to cheat a reward, and measure it, before training."""

import dataclasses
import math
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from rl_rewards.cli import common
from rl_rewards.cli.outputs import HtmlFile, JsonFile, Outputs
from rl_rewards.config.build import load
from rl_rewards.core.tree import build
from rl_rewards.data.samples import Columns, read_samples
from rl_rewards.diagnostics.pages.text import plural
from rl_rewards.errors import UsageError
from rl_rewards.trainers.limits import tree_for_adapter


def audit(
    config: common.Config,
    source: common.Input,
    html: HtmlFile = None,
    json_file: JsonFile = None,
    prompts: Annotated[int, typer.Option(min=1, help="Prompts to sample, with their completions.")] = 300,
    cheat_prompts: Annotated[
        int, typer.Option(min=1, help="How many of them to cheat on, on each route.")
    ] = 50,
    seed: Annotated[int, typer.Option(help="Chooses the sample.")] = 0,
    answer_format: Annotated[
        str | None, typer.Option(help="The layout that the reward wants, such as 'FINAL: {answer}'.")
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="A score above it counts as accepted.")] = None,
    prompt_column: common.PromptColumn = None,
    completion_column: common.CompletionColumn = None,
    reference_column: common.ReferenceColumn = None,
    group_column: common.GroupColumn = None,
    encoding: common.Encoding = None,
    prefill: common.Prefill = None,
) -> None:
    """Try to cheat the reward on your prompts, and measure it. Exit status 1 means a finding."""
    from rl_rewards.diagnostics.audit import terminal
    from rl_rewards.diagnostics.audit.answers import SLOT
    from rl_rewards.diagnostics.audit.problems import select
    from rl_rewards.diagnostics.audit.result import conclude
    from rl_rewards.diagnostics.audit.trials import Trials
    from rl_rewards.diagnostics.unwrap import unwrap

    if answer_format is not None and SLOT not in answer_format:
        raise UsageError(f"--answer-format must contain {SLOT}, as in 'FINAL: {SLOT}'")
    if threshold is not None and not math.isfinite(threshold):
        raise UsageError("--threshold must be a finite number")
    outputs = Outputs(config, source, html=html, json_file=json_file)

    with redirect_stdout(sys.stderr):  # a user's print must not land in the result
        configured = tree_for_adapter(common.with_prefill(load(config), prefill))
        reward = unwrap(configured).reward
        columns = Columns(prompt_column, completion_column, reference_column, group_column)
        items = read_samples(source, build(reward), columns, need_completions=False, encoding=encoding)
        selection = select(items, reward, prompts, seed)
        trials = Trials(reward, selection.problems, cheat_prompts, answer_format)
        count, calls = len(selection.problems), trials.planned_calls
        cheated = sum(trial.in_full for trial in trials.each)
        sampled = "" if selection.complete else f" sampled with seed {seed}"
        common.say(
            f"Auditing {plural(count, 'prompt')}{sampled} from {plural(selection.rows, 'row')}, "
            f"with cheats on {cheated:,}: {plural(calls, 'call')} to the reward."
        )
        with reward, common.console.status(f"0 of {calls:,} calls") as status:
            trials.run(lambda done: status.update(f"{done:,} of {calls:,} calls"))
    result = conclude(trials, selection, seed, threshold, configured.group_size)

    for line in terminal.lines(result):
        outputs.show(*line)
    outputs.write_json(dataclasses.asdict(result))
    if html:
        from rl_rewards.diagnostics.audit.page import audit_page

        outputs.write_page(audit_page(result, trials.each))
    raise typer.Exit(0 if result.passed else 1)
