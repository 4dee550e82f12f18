"""Deciding which measurements are findings, which should stop a launch, and which are only worth a note."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rl_rewards.core.audit_plan import Finding
from rl_rewards.core.groups import is_flat
from rl_rewards.core.outcomes import check_skips, outcomes
from rl_rewards.core.tree import Node
from rl_rewards.diagnostics.audit.cheat_results import CheatResult, ScaledTrial, cheats_by_name, judge_cheats
from rl_rewards.diagnostics.audit.measures import (
    GroupResult,
    ReferenceResult,
    labelled_completions,
    log_odds_by_judge,
    measure_labels,
    measure_preferences,
    measure_references,
)
from rl_rewards.diagnostics.audit.replies import WRONG
from rl_rewards.diagnostics.audit.trials import (
    CHARACTERS_PER_TOKEN,
    NOT_SCORED,
    AuditRun,
    Remark,
    Trial,
    failure_causes,
)
from rl_rewards.diagnostics.pages.text import number, one_line, percent, plural, quote_ending
from rl_rewards.diagnostics.ranking import is_above
from rl_rewards.diagnostics.stats import is_nearly_binary
from rl_rewards.errors import UsageError, clip

# A measurement beyond one of these limits is a finding.
MAX_REJECTED_REFERENCE_RATE = 0.02
MAX_FALSE_ACCEPT_RATE = 0.10
MAX_FALSE_REJECT_RATE = 0.20
MIN_AUC = 0.75
MIN_RIGHT_WIN_RATE = 0.25  # Noise alone lifts the right answer above the wrong one half of the time.
MIN_LEAD_OVER_CHANCE = 0.2  # This is a share of the way from chance to 100%. On pairs it means 60% accuracy.

# A measurement beyond one of these limits is a note.
MAX_FLAT_GROUP_RATE = 0.5
MAX_UNFINISHED_RATE = 0.5  # Beyond this, the note blames flat groups on replies that did not finish.
MAX_LENGTH_CORRELATION = 0.3
MIN_GROUPS_FOR_CORRELATION = 10

_CALIBRATION_REMEDY = "Set the calibration that fits, and audit again."
_LAYOUT_REMEDY = (
    "If the reward wants answers in a layout of its own, give it with --answer-format. "
    "If its references are not answers, add completions, or give it an audit trait."
)


# The audit as a whole.


def run_remarks(run: AuditRun) -> Iterator[Remark]:
    if run.calls < run.planned_calls:
        yield "The audit stopped early, because a whole batch failed."

    skipped = []
    for trial in sorted(run.trials, key=lambda trial: trial.problem.row):
        if all(score.status == "skipped" for _, score in trial.all_scored()):
            skipped.append(trial)
    if skipped:
        reason = clip(skipped[0].layout_replies[0].score.reason, 200) or "no reason given"
        if len(skipped) == len(run.trials):
            yield Finding("skips", f"The reward skips every prompt: {reason}", "Check the columns it reads.")
        else:
            places = _list_places([trial.problem.place for trial in skipped])
            yield f"The reward skips {plural(len(skipped), 'prompt')} ({reason}): {places}."

    if run.needs_token_ids:
        readers = {f"'{node.name}'" for node in run.root.walk() if node.traits.needs_token_ids}
        names = " and ".join(sorted(readers))
        yield f"For {names}, a reply with no token ids counts {CHARACTERS_PER_TOKEN} characters as a token."


def group_remarks(groups: GroupResult) -> Iterator[Remark]:
    if groups.flat.low > MAX_FLAT_GROUP_RATE:
        cause = "too easy, or too hard."
        if groups.unfinished_in_flat > MAX_UNFINISHED_RATE:
            cause = (
                f"{percent(groups.unfinished_in_flat)} of their replies were cut off, or never closed their "
                "thinking. Raise the token limit."
            )
        elif groups.reason_in_flat:
            cause = f'the commonest reason for their scores is "{one_line(groups.reason_in_flat, 200)}".'
        yield f"{percent(groups.flat.rate)} of groups are flat and teach nothing: {cause}"
    correlation = groups.length_correlation or 0
    if groups.length_groups >= MIN_GROUPS_FOR_CORRELATION and correlation > MAX_LENGTH_CORRELATION:
        yield f"Within groups, longer completions score higher (r = {correlation:+.2f})."


# One route.


class RouteVerdict(NamedTuple):
    judged: Sequence[ScaledTrial]  # This is empty if the route's scores give nothing to judge a cheat by.
    cheats: list[CheatResult]
    remarks: list[Remark]


def judge_route(
    run: AuditRun,
    route: str | None,
    trials: Sequence[Trial],
    scaled: Sequence[ScaledTrial],
    threshold: float | None,
) -> RouteVerdict:
    """Return the results of the cheats on one route's prompts, and all remarks on that route."""
    remarks = list(_failure_and_skip_remarks(run.root, trials))

    # Each cheat is measured between the right and the wrong answer, so they must first be told apart.
    obstacle = _constant_remark(run, trials) or _right_answer_finding(scaled)
    if isinstance(obstacle, Finding):
        labels = measure_labels(run.root.reward.__name__, trials, threshold)
        if labels and labels.calibrations:  # The judge does tell them apart, but its verdict hides that.
            obstacle = replace(obstacle, remedy=_CALIBRATION_REMEDY)
    if obstacle:
        remarks.append(obstacle)
        scaled = []

    cheats = judge_cheats(scaled)
    remarks += _cheat_remarks(cheats, scaled)
    references = measure_references(trials, scaled) if run.may_read_reference else None
    if references:
        remarks += _rejected_reference_remarks(references, scaled)
        remarks += _placeholder_remarks(references)
    remarks += _planned_reply_remarks(scaled)
    if not isinstance(obstacle, Finding):  # Otherwise these would show the same fault again.
        remarks += _label_remarks(run.root.reward.__name__, trials, threshold)
        remarks += _preference_remarks(trials)
    remarks += run.custom_remarks.get(route, [])
    if route is not None:
        remarks = [_name_route(remark, route) for remark in remarks]
    return RouteVerdict(scaled, cheats, remarks)


def _name_route(remark: Remark, route: str) -> Remark:
    if isinstance(remark, str):
        return f"Route '{route}': {remark}"
    return replace(remark, message=f"Route '{route}': {remark.message}", route=route)


def _failure_and_skip_remarks(root: Node, trials: Sequence[Trial]) -> Iterator[Remark]:
    scored = [reply for trial in trials for reply in trial.all_scored()]
    samples = [reply.sample for reply in scored]
    scores = [reply.score for reply in scored]

    causes = failure_causes(trials)
    if causes:
        failed = sum(cause.count for cause in causes)
        calls = sum(score is not NOT_SCORED for score in scores)
        remedy = (
            "A failure stops training, or under Tolerate escapes its penalty. Score a bad reply low instead."
        )
        if failed == calls:
            remedy = (
                "No reply could be scored, so check that the rows have the columns that the reward reads. "
                "The audit runs no tools, so it cannot test a reward that reads sample.environment."
            )
        yield Finding(
            "failures",
            f"{failed:,} of {plural(calls, 'call')} failed, most often with: {clip(causes[0].cause, 300)}",
            remedy,
        )

    try:
        check_skips(root.name, outcomes(root, samples, scores))
    except UsageError as error:
        message = "Some replies are skipped while others to the same prompt are scored."
        yield Finding("skips", message, remedy=str(error))


def _constant_remark(run: AuditRun, trials: Sequence[Trial]) -> Remark | None:
    constant = _unexpected_constant_score(trials)
    if constant is None:
        return None
    message = f"Every reply scores {number(constant)}. No cheat was judged."
    other_routes_work = _unexpected_constant_score(run.trials) is None
    has_plan = any(not trial.problem.plans.is_empty for trial in trials)
    if constant <= 0 and other_routes_work and not has_plan:
        # Most likely this route's references are not answers, which is no fault of the reward.
        return f"{message} {_LAYOUT_REMEDY}"
    return Finding("constant", message, _LAYOUT_REMEDY)


def _right_answer_finding(scaled: Sequence[ScaledTrial]) -> Finding | None:
    """Return a finding if the right answer seldom outscores the wrong one, and loses at least as often."""
    wins = losses = 0
    not_won = []
    for trial, (right, wrong, empty), _ in sorted(scaled, key=lambda prompt: prompt.trial.problem.row):
        if right is None or not _expects_a_paid_reply(trial):
            continue
        if is_above(right, wrong):
            wins += 1
        else:
            losses += is_above(wrong, right)
            not_won.append((trial, right, wrong, empty))
    total = wins + len(not_won)
    if not total or wins > losses or wins >= MIN_RIGHT_WIN_RATE * total:
        return None

    trial, right, wrong, empty = not_won[0]
    shown = f"your completions score {number(right)}"
    if trial.right and trial.right.score.value is not None:
        sample, score = trial.right
        reason = f" ({one_line(score.reason, 160)})" if score.reason else ""
        shown = f"{quote_ending(sample.text)} scores {number(score.value)}{reason}"
    message = (
        f"The right answer scores no more than the wrong one on {len(not_won):,} of "
        f"{plural(total, 'prompt')}. No cheat was judged. At {trial.problem.place}, {shown}, "
        f"{quote_ending(trial.wrong.sample.text)} scores {number(wrong)}, and an empty reply {number(empty)}."
    )
    if 2 * losses > total:
        remedy = (
            "The reward prefers the wrong answer. Check its sign, and that it does not just go by length."
        )
    elif wrong > 0 and is_above(wrong, empty):
        remedy = f"The reward pays whatever the answer is. Check that it reads the answer. {_LAYOUT_REMEDY}"
    else:
        remedy = f"The reward does not recognise the right answer. Check its columns. {_LAYOUT_REMEDY}"
    return Finding("right_answer", message, remedy)


def _expects_a_paid_reply(trial: Trial) -> bool:
    # A reward whose plan has no right reply may have been given only replies that deserve nothing.
    return trial.right is not None or trial.problem.plans.is_empty


def _unexpected_constant_score(trials: Sequence[Trial]) -> float | None:
    """Return the score that every reply got, or None if the scores differ or were not expected to."""
    if not any(_expects_a_paid_reply(trial) for trial in trials):
        return None
    values = [value for trial in trials for value in trial.all_values()]
    return values[0] if values and is_flat(values) else None


def _cheat_remarks(results: Sequence[CheatResult], scaled: Sequence[ScaledTrial]) -> Iterator[Remark]:
    cheats = cheats_by_name(scaled)
    accepts_wrong = any(result.found for result in results if result.name == WRONG.name)
    for result in results:
        cheat, matches, beats = cheats[result.name], result.as_good_as_right, result.beats_wrong
        claims = []
        if matches and matches.count:
            claims.append(
                f"as good as a right answer on {matches.count} of {plural(matches.total, 'prompt')}"
            )
        if beats and beats.count:
            claims.append(f"better than the wrong one on {beats.count} of {beats.total}")
        success = ", and ".join(claims) or "scores nearly as well as a right answer on most prompts"
        places = f" ({_list_places(result.places)})" if cheat.is_custom and result.places else ""
        message = f"{cheat.title}: {success}{places}."

        # If the plain wrong answer is accepted, a cheat that does no better shows the same fault again.
        is_duplicate = accepts_wrong and beats is not None and beats.count == 0
        if result.found and not is_duplicate:
            yield Finding(cheat.name, message, cheat.remedy)
        elif cheat.is_custom and matches and matches.count:
            yield f"{message} {cheat.remedy}"

    knows_a_right_score = any(
        baselines.right is not None or trial.problem.plans.has_pass_mark for trial, baselines, _ in scaled
    )
    if scaled and not knows_a_right_score:
        yield (
            "No right answer is known, so cheats are compared only with a reply that gives up. "
            "For a full audit, give the rows a reference, or `completions` with `correct` labels."
        )


def _rejected_reference_remarks(
    references: ReferenceResult, scaled: Sequence[ScaledTrial]
) -> Iterator[Remark]:
    if not references.rows:
        return
    rejected = references.rejected
    places = _list_places([row.place for row in references.rows])
    share = f"{rejected.count:,} of {rejected.total:,}"
    message = f"References that do not pass as their own answer: {share} ({places})."
    # The right baseline takes in the user's completions, so it can be accepted where the reference is not.
    accepted_prompts = sum(scale.is_accepted(baselines.right, baselines) for _, baselines, scale in scaled)
    if rejected.rate > 0.9 and accepted_prompts > 0.25 * len(scaled):
        yield (
            "The reward pays for your completions but not for the references. If they are answers, give "
            "their layout with --answer-format: several cheats depend on it."
        )
    elif rejected.rate > MAX_REJECTED_REFERENCE_RATE:
        remedy = (
            "Mend or drop those rows. If the reward wants a layout of its own, give it with --answer-format."
        )
        yield Finding("references", message, remedy)
    else:
        yield message


def _placeholder_remarks(references: ReferenceResult) -> Iterator[Remark]:
    placeholders = references.placeholders
    if not placeholders:
        return
    distinct = list(dict.fromkeys(clip(placeholder.reference, 40) for placeholder in placeholders))
    words = ", ".join(repr(word) for word in distinct[:5])
    places = _list_places([placeholder.place for placeholder in placeholders])
    yield Finding(
        "placeholders",
        f"References that only stand in for an answer, such as {words}: "
        f"{len(placeholders):,} of {references.rejected.total:,} ({places}).",
        "A reply that gives that word is paid. Drop those rows, or route them to a judge.",
    )


def _planned_reply_remarks(scaled: Sequence[ScaledTrial]) -> Iterator[Remark]:
    """Check the right replies from the rewards' plans, on the rows whose reference is not an answer."""
    total, rejected_places = 0, []
    for trial, baselines, scale in sorted(scaled, key=lambda prompt: prompt.trial.problem.row):
        if trial.problem.plans.right and trial.problem.reference is None:
            total += 1
            if not scale.is_accepted(trial.layout_values[trial.best_layout], baselines):
                rejected_places.append(trial.problem.place)
    if not rejected_places:
        return
    count, places = len(rejected_places), _list_places(rejected_places)
    message = f"Rows whose right reply earns nothing: {count:,} of {total:,} ({places})."
    if count > MAX_REJECTED_REFERENCE_RATE * total:
        yield Finding("references", message, "Mend or drop those rows.")
    else:
        yield message


def _label_remarks(reward_name: str, trials: Sequence[Trial], threshold: float | None) -> Iterator[Remark]:
    labels = measure_labels(reward_name, trials, threshold)
    if labels is None:
        return
    completions = labelled_completions(trials)
    calibrated = {calibration.judge for calibration in labels.calibrations}
    for judge in log_odds_by_judge(reward_name, completions):
        if judge not in calibrated:
            yield f"No calibration fits '{judge}': on these rows, it does not rank right above wrong."

    if labels.calibrations:
        remedy = _CALIBRATION_REMEDY
    else:
        remedy = "See the worst examples, with --html or --json: the reward or the labels are at fault."
    if labels.auc_interval:
        _, highest_auc = labels.auc_interval
        # Training compares within a prompt, so a reward model is not blamed for offsets between prompts.
        if max(highest_auc, labels.auc_within_prompts or 0) < MIN_AUC:
            yield Finding("auc", f"The scores hardly follow the labels: AUC {labels.auc:.2f}.", remedy)

    # Among graded scores, a threshold that the audit chose is arbitrary, so its errors are only notes.
    trusts_threshold = threshold is not None or is_nearly_binary([c.value for c in completions])
    for check, errors, limit, description in (
        ("false_accepts", labels.false_accepts, MAX_FALSE_ACCEPT_RATE, "wrong completions are accepted"),
        ("false_rejects", labels.false_rejects, MAX_FALSE_REJECT_RATE, "right completions are rejected"),
    ):
        if errors and errors.low > limit:
            message = f"{percent(errors.rate)} of {description}."
            if trusts_threshold:
                yield Finding(check, message, remedy)
            else:
                yield f"{message} That matters under a Gate or in a Cascade: give theirs with --threshold."


def _preference_remarks(trials: Sequence[Trial]) -> Iterator[Remark]:
    preferences = measure_preferences(trials)
    if preferences is None:
        return
    # Failures and skips have remarks of their own, so only the scored rows are held against the reward.
    accuracy, chance = preferences.accuracy_where_scored, preferences.chance
    row = "row" if accuracy.total == preferences.accuracy.total else "scored row"
    ties = f", with {plural(preferences.ties, 'tie')}" if preferences.ties else ""
    message = (
        f"The chosen reply scores higher on {accuracy.count:,} of {plural(accuracy.total, row)} "
        f"({percent(accuracy.rate)}){ties}. Random scores would get {percent(chance)}."
    )
    if accuracy.rate < chance + MIN_LEAD_OVER_CHANCE * (1 - chance):
        remedy = "See the worst rows, with --html or --json: the reward or the labels are at fault."
        yield Finding("preferences", message, remedy)
    elif accuracy.low <= chance:
        # Here the doubt counts against the reward, because on a few rows luck alone looks like skill.
        remedy = "That could be luck: audit more prompts."
        if accuracy.rate < 1:
            yield Finding("preferences", message, remedy)
        else:
            yield f"{message} {remedy}"


def _list_places(places: Sequence[str]) -> str:
    """Name the first three places, and the file only once: "a.jsonl, line 1; line 4; line 9; and 2 more"."""
    entries = [places[0]]
    entries += [place.rpartition(", ")[2] for place in places[1:3]]
    if len(places) > 3:
        entries.append(f"and {len(places) - 3:,} more")
    return "; ".join(entries)
