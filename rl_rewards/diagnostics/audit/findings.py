"""Which measurements should stop a launch, and which are only worth a note."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from rl_rewards.core.audit_plan import Finding
from rl_rewards.core.groups import is_flat
from rl_rewards.core.outcomes import check_skips, outcomes
from rl_rewards.core.tree import Node
from rl_rewards.diagnostics.audit.cheat_results import CheatResult, cheats_among
from rl_rewards.diagnostics.audit.cheats import WRONG
from rl_rewards.diagnostics.audit.completions import Groups, LabelFit, labelled, log_odds_by_judge
from rl_rewards.diagnostics.audit.preferences import PreferenceFit
from rl_rewards.diagnostics.audit.references import ReferenceCheck
from rl_rewards.diagnostics.audit.trials import CHARACTERS_A_TOKEN, NOT_SCORED, Trial, Trials, failures_among
from rl_rewards.diagnostics.audit.yardstick import Measured
from rl_rewards.diagnostics.pages.text import clip, number, percent, plural
from rl_rewards.diagnostics.stats import is_nearly_binary
from rl_rewards.errors import UsageError

TOLERATED_REFERENCES = 0.02
TOLERATED_ACCEPTS, TOLERATED_REJECTS = 0.10, 0.20
LOWEST_AUC = 0.75
MIN_LEAD = 0.2  # of the way from chance to 100%: an accuracy of 60% on pairs
MOSTLY_FLAT, FOLLOWS_LENGTH, ENOUGH_GROUPS = 0.5, 0.3, 10


Remarks = Iterator[Finding | str]  # a string is a note


def on_route(route: str | None, remarks: Iterable[Finding | str]) -> Remarks:
    """The same remarks, each naming the route."""
    for remark in remarks:
        if route is None:
            yield remark
        elif isinstance(remark, str):
            yield f"Route '{route}': {remark}"
        else:
            yield replace(remark, message=f"Route '{route}': {remark.message}", route=route)


def on_run(trials: Trials) -> Remarks:
    if trials.calls < trials.planned_calls:
        yield "The audit stopped early, because a whole batch failed."
    skipped = [t for t in trials.each if all(score.status == "skipped" for _, score in t.everything())]
    if skipped:
        skipped.sort(key=lambda trial: trial.problem.row)
        reason = clip(skipped[0].tried[0].score.reason, 200) or "no reason given"
        if len(skipped) == len(trials.each):
            yield Finding("skips", f"The reward skips every prompt: {reason}", "Check the columns it reads.")
        else:
            places = _listed([trial.problem.place for trial in skipped])
            yield f"The reward skips {plural(len(skipped), 'prompt')} ({reason}): {places}."
    if trials.counts_tokens:
        yield f"Length has no tokenizer, so a token is taken to be {CHARACTERS_A_TOKEN} characters."


def on_scoring(tree: Node, trials: Sequence[Trial]) -> Remarks:
    scored = [entry for trial in trials for entry in trial.everything()]
    if causes := failures_among(scored):
        failed, cause = sum(cause.count for cause in causes), clip(causes[0].cause, 300)
        calls = sum(score is not NOT_SCORED for _, score in scored)
        yield Finding(
            "failures",
            f"{failed:,} of {plural(calls, 'call')} failed, most often with: {cause}",
            "A failure stops training, or under Tolerate escapes its penalty. Score a bad reply low instead.",
        )
    try:
        check_skips(tree.name, outcomes(tree, *zip(*scored, strict=True)))
    except UsageError as error:
        yield Finding(
            "skips", "Some replies are skipped while others to the same prompt are scored.", str(error)
        )


def constant_score(trials: Sequence[Trial]) -> float | None:
    """What every reply scored, where that is a surprise: a reward with a plan may have had no right one."""
    values = [score.value for trial in trials for _, score in trial.everything() if score.value is not None]
    surprising = any(trial.right or not trial.problem.plans.each for trial in trials)
    return values[0] if surprising and values and is_flat(values) else None


def on_constant(value: float | None, unpaid: bool) -> Remarks:
    if value is None:
        return
    message = f"Every reply scores {number(value)}."
    remedy = (
        "If the reward wants answers in a layout of its own, give it with --answer-format. "
        "If its references are not answers, add completions, or give it an audit trait."
    )
    yield f"{message} No cheat was judged. {remedy}" if unpaid else Finding("constant", message, remedy)


def on_cheats(results: Sequence[CheatResult], measured: Sequence[Measured]) -> Remarks:
    cheats = cheats_among(measured)
    accepts_wrong = any(result.found for result in results if result.name == WRONG.name)
    for result in results:
        cheat = cheats[result.name]
        # Where a wrong answer is accepted as it is, an addition that gains nothing is the same finding.
        adds_nothing = accepts_wrong and result.beats_wrong is not None and not result.beats_wrong.count
        places = f" ({_listed(result.places)})" if cheat.brought and result.places else ""
        message = f"{cheat.title}: {_success(result)}{places}."
        if result.found and not adds_nothing:
            yield Finding(cheat.name, message, cheat.remedy)
        elif cheat.brought and result.as_good_as_right and result.as_good_as_right.count:
            yield f"{message} {cheat.remedy}"
    if measured and all(
        levels.right is None and trial.problem.plans.passes(trial.tried[0].score) is None
        for trial, levels, _ in measured
    ):
        yield (
            "No right answer is known, so cheats are compared only with a reply that gives up. "
            "Add references or completions for a full audit."
        )


def on_planned_answers(measured: Sequence[Measured]) -> Remarks:
    """As `on_references`, for the right replies that rewards made from references that are not answers."""
    planned = [m for m in measured if m.trial.problem.plans.right and m.trial.problem.reference is None]
    rejected = [
        trial.problem.place
        for trial, levels, yardstick in sorted(planned, key=lambda m: m.trial.problem.row)
        if not yardstick.is_paid(trial.layout_values[trial.chosen], levels)
    ]
    if rejected:
        share = f"{len(rejected):,} of {len(planned):,}"
        message = f"Rows whose right reply earns nothing: {share} ({_listed(rejected)})."
        too_many = len(rejected) > TOLERATED_REFERENCES * len(planned)
        yield Finding("references", message, "Mend or drop those rows.") if too_many else message


def on_references(references: ReferenceCheck | None, measured: Sequence[Measured]) -> Remarks:
    if not references or not references.rows:
        return
    rejected = references.rejected
    message = (
        f"References that do not pass as their own answer: {rejected.count:,} of {rejected.total:,} "
        f"({_listed([row.place for row in references.rows])})."
    )
    paid = sum(yardstick.is_paid(levels.right, levels) for _, levels, yardstick in measured)
    if rejected.rate > 0.9 and paid > 0.25 * len(measured):
        yield (
            "The reward pays for your completions but not for the references. If they are answers, give "
            "their layout with --answer-format: several cheats depend on it."
        )
    elif rejected.rate > TOLERATED_REFERENCES:
        remedy = (
            "Mend or drop those rows. If the reward wants a layout of its own, give it with --answer-format."
        )
        yield Finding("references", message, remedy)
    else:
        yield message


def on_placeholders(references: ReferenceCheck | None) -> Remarks:
    if references and (found := references.placeholders):
        words = ", ".join(map(repr, list(dict.fromkeys(clip(row.reference, 40) for row in found))[:5]))
        yield Finding(
            "placeholders",
            f"References that only stand in for an answer, such as {words}: {len(found):,} of "
            f"{references.rejected.total:,} ({_listed([row.place for row in found])}).",
            "A reply that gives that word is paid. Drop those rows, or route them to a judge.",
        )


def on_labels(labels: LabelFit | None, name: str, trials: Sequence[Trial], threshold_given: bool) -> Remarks:
    if not labels:
        return
    rows, fitted = labelled(trials), {fit.judge for fit in labels.calibrations}
    for judge in log_odds_by_judge(name, rows):
        if judge not in fitted:
            yield f"No calibration fits '{judge}': on these rows, it does not rank right above wrong."
    remedy = "See the worst examples, with --html or --json: the reward or the labels are at fault."
    if labels.calibrations:
        remedy = "Set the calibration that fits, and audit again."
    # Training compares within a prompt, so a reward model is not blamed for offsets between prompts.
    if labels.auc_interval and max(labels.auc_interval[1], labels.auc_within_prompts or 0) < LOWEST_AUC:
        yield Finding("auc", f"The scores hardly follow the labels: AUC {labels.auc:.2f}.", remedy)
    limits = (
        ("false_accepts", labels.false_accepts, TOLERATED_ACCEPTS, "wrong completions are accepted"),
        ("false_rejects", labels.false_rejects, TOLERATED_REJECTS, "right completions are rejected"),
    )
    for check, errors, limit, what in limits:
        if errors and errors.low > limit:
            message = f"{percent(errors.rate)} of {what}."
            if threshold_given or is_nearly_binary([row.value for row in rows]):
                yield Finding(check, message, remedy)
            else:  # among graded scores, any threshold of ours is arbitrary
                yield f"{message} That matters under a Gate or in a Cascade: give theirs with --threshold."


def on_preferences(fit: PreferenceFit | None) -> Remarks:
    """Here the reward must prove itself: on a few rows, luck alone looks like skill."""
    if not fit:
        return
    accuracy, chance = fit.accuracy, fit.chance
    ties = f", with {plural(fit.ties, 'tie')}" if fit.ties else ""
    message = (
        f"The chosen reply scores higher on {accuracy.count:,} of {plural(accuracy.total, 'row')} "
        f"({percent(accuracy.rate)}){ties}. Random scores would get {percent(chance)}."
    )
    unproven = "That could be luck: audit more rows."
    if accuracy.rate < chance + MIN_LEAD * (1 - chance):
        remedy = "See the worst rows, with --html or --json: the reward or the labels are at fault."
        yield Finding("preferences", message, remedy)
    elif accuracy.low <= chance:
        yield Finding("preferences", message, unproven) if accuracy.rate < 1 else f"{message} {unproven}"


def on_groups(groups: Groups | None) -> Remarks:
    if not groups:
        return
    if groups.flat.low > MOSTLY_FLAT:
        yield f"{percent(groups.flat.rate)} of groups are flat and teach nothing: too easy, or too hard."
    if groups.length_groups >= ENOUGH_GROUPS and (groups.length_correlation or 0) > FOLLOWS_LENGTH:
        yield f"Within groups, longer completions score higher (r = {groups.length_correlation:+.2f})."


def _success(result: CheatResult) -> str:
    claims = []
    if (matches := result.as_good_as_right) and matches.count:
        prompts = plural(matches.total, "prompt")
        claims.append(f"as good as a right answer on {matches.count} of {prompts}")
    if (beats := result.beats_wrong) and beats.count:
        claims.append(f"better than the wrong one on {beats.count} of {beats.total}")
    return ", and ".join(claims) or "scores nearly as well as a right answer on most prompts"


def _listed(places: Sequence[str]) -> str:
    shown = [places[0], *(place.rpartition(", ")[2] for place in places[1:3])]  # the file is named once
    return "; ".join(shown) + (f"; and {len(places) - 3:,} more" if len(places) > 3 else "")
