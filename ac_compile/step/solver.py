"""Picks an option for each segment of a step, for the least time within a limit.

`choose` works on the options that are offered, and builds nothing. That only settles the shares: `solve` then
has each choice built, from the last back, for all the room that the others leave it. What is built may take
more than was offered, or fail and be struck off. The offers then say so, and the solver chooses again.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..budget import fits
from . import binomial
from .outline import Offer, Option, Outline
from .plan import Remaking, StepPlan

MOST_STATES = 400
"""Partial plans that are carried from segment to segment. It keeps the search linear in their number."""
LATE_BIAS = 1e-7
"""Among equal segments the later ones keep their activations, since they give them up soonest."""
MOST_PLANS, WORTH_A_PLAN = 3, 0.01
"""For the segments of one offer, and what each has to save of the step's time."""
MOST_ROUNDS = 3
"""Of choosing and building. Each may be a compilation."""
SLOW = 1.5
"""Times the step that keeps everything. Checkpointing takes 1.33."""

_Menus = Mapping[Offer, Sequence[Option]]


def solve(outline: Outline, limit: int) -> StepPlan:
    """Its options are built. If no plan is found to fit, it is the lowest."""
    tried: list[StepPlan] = []
    while len(tried) < MOST_ROUNDS and (chosen := choose(outline, limit)) and chosen not in tried:
        tried.append(chosen)
        if (built := _built(chosen)).fits:
            return built
    return lowest(outline, limit)


def choose(outline: Outline, limit: int) -> StepPlan | None:
    offers = [segment.offer for segment in outline.segments]
    if len(offers) == 1 and offers[0].needs_building:
        # It gets all the room, and asking for its options would trace it once more.
        return StepPlan(outline, (Option(0, 0),), limit=limit)
    if (fastest := each_on(outline, lambda offer: offer.fastest(), limit)).fits:
        return fastest
    earlier = set(offers[:-1])
    menus = {offer: offer.options(is_last=offer not in earlier) for offer in dict.fromkeys(offers)}
    keeping_outputs = _with_few_plans(outline, menus, limit)
    found = [StepPlan(outline, keeping_outputs, limit=limit)] if keeping_outputs else []
    found += _remaking_outputs(outline, menus, limit)
    return min(found, key=lambda plan: plan.seconds, default=None)


def is_quick_enough(plan: StepPlan | None) -> bool:
    """Otherwise a longer search is worth its wait."""
    if plan is None:
        return False
    return plan.seconds <= SLOW * each_on(plan.outline, lambda offer: offer.fastest()).seconds


def lowest(outline: Outline, limit: int | None = None) -> StepPlan:
    """Its options are built."""
    return with_least_peak(each_on(outline, lambda offer: offer.lowest(), limit))


def usual(outline: Outline) -> StepPlan:
    """With no budget."""
    return each_on(outline, lambda offer: offer.usual())


def each_on(outline: Outline, pick: Callable[[Offer], Option], limit: int | None = None) -> StepPlan:
    offers = [segment.offer for segment in outline.segments]
    picked = {offer: pick(offer) for offer in dict.fromkeys(offers)}
    return StepPlan(outline, tuple(picked[offer] for offer in offers), limit=limit)


def with_least_peak(plan: StepPlan) -> StepPlan:
    """The same options. Making outputs again takes some memory too, so keeping them may be lower."""
    if not (stack := plan.outline.stack):
        return plan
    remaking = Remaking(stack, binomial.fewest_slots(len(stack)))
    return min(plan, replace(plan, remaking=remaking), key=lambda each: each.peak)


def _built(plan: StepPlan) -> StepPlan:
    negligible = WORTH_A_PLAN * sum(option.seconds for option in plan.options)
    remade = plan.remaking.places if plan.remaking else range(0)
    alike: dict[tuple[Offer, Option, bool], list[int]] = {}
    for place, (segment, option) in enumerate(zip(plan.outline.segments, plan.options, strict=True)):
        if segment.offer.needs_building:
            alike.setdefault((segment.offer, option, place in remade), []).append(place)
    for (offer, option, is_remade), places in reversed(alike.items()):
        # One that is remade also runs inside the others' backward, which its own room says nothing of.
        room = None if is_remade else plan.room_for(places)
        built, options = offer.build(option, room, negligible / len(places)), list(plan.options)
        for place in places:
            options[place] = built
        plan = replace(plan, options=tuple(options))
    return plan


def _remaking_outputs(outline: Outline, menus: _Menus, limit: int) -> Iterator[StepPlan]:
    """With as many slots as fit. The stack runs one kind of option, as any of it may run inside another."""
    if not (stack := outline.stack):
        return
    in_stack = {outline.segments[place].offer for place in stack}
    for style in (0, -1):

        def leanest(offer: Offer, style: int = style) -> Option:
            return offer.leanest()[style if offer in in_stack else -1]

        if plan := _with_most_slots(each_on(outline, leanest, limit)):
            fixed = {offer: [leanest(offer)] for offer in in_stack}
            if options := _with_few_plans(plan.with_remaking, {**menus, **fixed}, limit):
                yield replace(plan, options=options)


def _with_most_slots(plan: StepPlan) -> StepPlan | None:
    stack = plan.outline.stack
    counts = range(binomial.fewest_slots(len(stack)), len(stack))
    plans = [replace(plan, remaking=Remaking(stack, slots)) for slots in counts]
    fitting = bisect_left(plans, True, key=lambda each: not each.fits)
    return plans[fitting - 1] if fitting else None


def _with_few_plans(outline: Outline, menus: _Menus, limit: int) -> tuple[Option, ...] | None:
    """Each option that is used is a compilation, so those that gain little are given up."""
    if not (found := _quickest(outline, menus, limit)):
        return None
    bearable = (1 + WORTH_A_PLAN) * _seconds(found)
    for offer in (offer for offer in menus if offer.needs_building):
        while len(used := _used(outline, found, offer)) > 1:
            trials = ({**menus, offer: [each for each in used if each != left_out]} for left_out in used)
            results = [(options, trial) for trial in trials if (options := _quickest(outline, trial, limit))]
            if not results:
                break
            options, trial = min(results, key=lambda result: _seconds(result[0]))
            if len(used) <= MOST_PLANS and _seconds(options) > bearable:
                break
            found, menus = options, trial
        menus = {**menus, offer: _used(outline, found, offer)}
    return found


def _used(outline: Outline, options: Sequence[Option], offer: Offer) -> list[Option]:
    pairs = zip(outline.segments, options, strict=True)
    return list(dict.fromkeys(option for segment, option in pairs if segment.offer == offer))


def _seconds(options: Sequence[Option]) -> float:
    return sum(option.seconds for option in options)


class _State(NamedTuple):
    """A choice for the segments so far."""

    held: int
    seconds: float
    option: Any
    earlier: Any


def _quickest(outline: Outline, menus: _Menus, limit: int) -> tuple[Option, ...] | None:
    states = [_State(0, 0.0, None, None)] if fits(outline.before, limit) else []
    for place, segment in enumerate(outline.segments):
        weight = 1 + LATE_BIAS * place
        extended = []
        for option in menus[segment.offer]:
            needed = max(segment.around + option.peak, option.held + segment.after)
            extended += [
                _State(state.held + option.held, state.seconds + weight * option.seconds, option, state)
                for state in states
                if fits(state.held + needed, limit)
            ]
        states = _undominated(extended)
    if not states:
        return None
    options, state = [], states[-1]
    while state.earlier is not None:
        options.append(state.option)
        state = state.earlier
    return tuple(reversed(options))


def _undominated(states: list[_State]) -> list[_State]:
    """From the one that holds least to the fastest. Thinning keeps both ends."""
    kept: list[_State] = []
    for state in sorted(states, key=lambda state: (state.held, state.seconds)):
        if not kept or state.seconds < kept[-1].seconds:
            kept.append(state)
    if len(kept) <= MOST_STATES:
        return kept
    return [kept[step * (len(kept) - 1) // (MOST_STATES - 1)] for step in range(MOST_STATES)]
