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
from rl_rewards.data.log import find_inputs
from rl_rewards.data.samples import Columns, read_samples
from rl_rewards.diagnostics.pages.text import plural
from rl_rewards.errors import UsageError
from rl_rewards.trainers.limits import tree_for_adapter


def audit(
    config: common.Config,
    source: common.Input,
    html: HtmlFile = None,
    json_file: JsonFile = None,
    prompts: Annotated[
        int,
        typer.Option(
            min=1,
            metavar="N",
            help="How many prompts to sample. Each costs 5 to 10 calls, and one for each of up to 256 "
            "completions. To check every reference, give the file's size.",
        ),
    ] = 300,
    cheat_prompts: Annotated[
        int,
        typer.Option(
            min=1,
            metavar="N",
            help="How many of those prompts get every cheat, on each route. Each costs about 20 more calls.",
        ),
    ] = 50,
    seed: Annotated[
        int, typer.Option(metavar="N", help="Chooses the prompts, whatever the order of the rows.")
    ] = 0,
    answer_format: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="A layout that the reward demands, such as 'FINAL: {answer}'."),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="A score above X counts as accepted. The default is 0.5 for probabilities, or else halfway "
            "between the mean scores of the right and the wrong completions.",
        ),
    ] = None,
    prompt_column: common.PromptColumn = None,
    completion_column: common.CompletionColumn = None,
    reference_column: common.ReferenceColumn = None,
    group_column: common.GroupColumn = None,
    encoding: common.Encoding = None,
    prefill: common.Prefill = None,
) -> None:
    """Try to cheat the reward on your prompts, and measure it. Exit status 1 means a finding."""
    from rl_rewards.diagnostics.audit.problems import select_problems
    from rl_rewards.diagnostics.audit.replies import SLOT
    from rl_rewards.diagnostics.audit.result import audit_result, terminal_lines
    from rl_rewards.diagnostics.audit.trials import AuditRun
    from rl_rewards.diagnostics.unwrap import unwrap

    if answer_format is not None and SLOT not in answer_format:
        raise UsageError(f"--answer-format must contain {SLOT}, as in 'FINAL: {SLOT}'")
    if threshold is not None and not math.isfinite(threshold):
        raise UsageError("--threshold must be a finite number")
    outputs = Outputs(config, *find_inputs([source]), html=html, json_file=json_file)

    with redirect_stdout(sys.stderr):  # What the user's code prints must not land in the result.
        configured = tree_for_adapter(common.with_prefill(load(config), prefill))
        root = unwrap(configured)
        columns = Columns(prompt_column, completion_column, reference_column, group_column)
        items = read_samples(source, root, columns, need_completions=False, encoding=encoding)
        selection = select_problems(items, root, prompts, seed)
        run = AuditRun(root, selection.problems, cheat_prompts, answer_format)

        calls = run.planned_calls
        with_cheats = sum(trial.gets_all_cheats for trial in run.trials)
        sampled = "" if selection.is_whole_input else f" sampled with seed {seed}"
        common.say(
            f"Auditing {plural(len(run.trials), 'prompt')}{sampled} from {plural(selection.rows, 'row')}, "
            f"with cheats on {with_cheats:,}: {plural(calls, 'call')} to the reward."
        )
        with root.reward, common.console.status(f"0 of {calls:,} calls") as status:
            run.score_all(lambda done: status.update(f"{done:,} of {calls:,} calls"))
    # The group size may be a setting of a `Normalize`, which the unwrapped tree lacks.
    result = audit_result(run, selection.rows, seed, threshold, configured.group_size)

    for line, style in terminal_lines(result):
        outputs.show(line, style)
    outputs.write_json(dataclasses.asdict(result))
    if html:
        from rl_rewards.diagnostics.audit.page import audit_page  # This needs the `report` extra.

        outputs.write_page(audit_page(result, run.trials))
    raise typer.Exit(0 if result.passed else 1)
