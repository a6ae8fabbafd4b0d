"""Picks an option for each segment of a step, for the least time within a limit.

`choose` works on the options that are offered, and builds nothing. That only settles the shares: `solve` then
has each choice built, from the last back, for all the room that the others leave it. What is built may take
more than was offered, or fail and be struck off. The offers then say so, and the solver chooses again.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..budget import fits
from . import binomial
from .outline import Offer, Option, Outline, Room
from .plan import Remaking, StepPlan
from .search import Menus, quickest

MOST_PLANS, WORTH_A_PLAN = 3, 0.01
"""For the segments of one offer, and what each has to save of the step's time."""
WORTH_A_SEARCH = 1.03
"""Times what an option takes. With less room than this, it is built as it was offered."""
MOST_ROUNDS = 3
"""Of choosing and building. Each may be a compilation."""
SLOW = 1.5
"""Times the step that keeps everything. Checkpointing takes 1.33."""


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
    menus = {offer: _menu(outline, offer, limit, offer not in earlier) for offer in dict.fromkeys(offers)}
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


def planned_lowest(outline: Outline) -> StepPlan:
    """Nothing is built for it."""
    return with_least_peak(each_on(outline, lambda offer: offer.leanest()[-1]))


def usual(outline: Outline) -> StepPlan:
    """With no budget."""
    return each_on(outline, lambda offer: offer.usual())


def each_on(outline: Outline, pick: Callable[[Offer], Option], limit: int | None = None) -> StepPlan:
    offers = [segment.offer for segment in outline.segments]
    picked = {offer: pick(offer) for offer in dict.fromkeys(offers)}
    return StepPlan(outline, tuple(picked[offer] for offer in offers), limit=limit)


def with_least_peak(plan: StepPlan) -> StepPlan:
    """The same options. Making outputs again takes some memory too, so keeping them may be lower."""
    found = [plan, with_most_offloaded(plan)]
    if stack := plan.outline.stack:
        found.append(replace(plan, remaking=Remaking(stack, binomial.fewest_slots(len(stack)))))
    return min(found, key=lambda each: each.peak)


def with_most_offloaded(plan: StepPlan) -> StepPlan:
    """The same options. What the last segment holds would have to come back at once."""
    if not plan.outline.host.nbytes:
        return plan
    counts = range(1, len(plan.options))
    count = bisect_left(counts, True, key=lambda each: not plan.offloading_first(each).has_room_on_host)
    return plan.offloading_first(count)


def _menu(outline: Outline, offer: Offer, limit: int, is_last: bool) -> Sequence[Option]:
    """With offload, a block whose fastest plan is too high can have nearly all of the limit to itself."""
    if is_last or not outline.host.nbytes:
        return offer.options(is_last)
    leanest = with_most_offloaded(each_on(outline, lambda each: each.leanest()[-1]))
    own = [place for place, segment in enumerate(outline.segments) if segment.offer == offer]
    spare = limit - max(map(leanest.beside, own))
    if fits(offer.fastest().peak, spare):
        return offer.options(is_last)
    lowest = leanest.options[own[0]]
    # One of its kind is in flight beside it, and all of them share the host.
    most_held = min(outline.host.nbytes // len(own) - outline.host.page, (spare - lowest.peak) // 2)
    if most_held > lowest.held:
        return offer.within([Room(spare - most_held, most_held)])
    return offer.within([Room(max(spare, 1), max(outline.host.nbytes // len(own), lowest.held))])


def _built(plan: StepPlan) -> StepPlan:
    negligible = WORTH_A_PLAN * sum(option.seconds for option in plan.options)
    remade = plan.remaking.places if plan.remaking else range(0)
    offloaded = {place: option.waits for place, option in enumerate(plan.options) if option.host}
    alike: dict[tuple[Offer, Option, bool], list[int]] = {}
    for place, (segment, option) in enumerate(zip(plan.outline.segments, plan.options, strict=True)):
        if segment.offer.needs_building:
            alike.setdefault((segment.offer, option.on_device, place in remade), []).append(place)
    for (offer, option, is_remade), places in reversed(alike.items()):
        # One that is remade also runs inside the others' backward, which its own room says nothing of.
        room = None if is_remade else plan.room_for(places)
        if room and option.way and _is_filled(room, option):
            room = None
        built, options = offer.build(option, room, negligible / len(places)), list(plan.options)
        for place in places:
            options[place] = built
        plan = replace(plan, options=tuple(options)).offloading(offloaded)
    return plan


def _is_filled(room: Room, option: Option) -> bool:
    return room.peak <= WORTH_A_SEARCH * option.peak and room.held <= WORTH_A_SEARCH * option.held


def _remaking_outputs(outline: Outline, menus: Menus, limit: int) -> Iterator[StepPlan]:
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


def _with_few_plans(outline: Outline, menus: Menus, limit: int) -> tuple[Option, ...] | None:
    """Each option that is used is a compilation, so those that gain little are given up."""
    if not (found := quickest(outline, menus, limit)):
        return None
    bearable = (1 + WORTH_A_PLAN) * outline.seconds(found)
    for offer in (offer for offer in menus if offer.needs_building):
        while len(used := _used(outline, found, offer)) > 1:
            trials = ({**menus, offer: [each for each in used if each != left_out]} for left_out in used)
            results = [(options, trial) for trial in trials if (options := quickest(outline, trial, limit))]
            if not results:
                break
            options, trial = min(results, key=lambda result: outline.seconds(result[0]))
            if len(used) <= MOST_PLANS and outline.seconds(options) > bearable:
                break
            found, menus = options, trial
        menus = {**menus, offer: _used(outline, found, offer)}
    return found


def _used(outline: Outline, options: Sequence[Option], offer: Offer) -> list[Option]:
    pairs = zip(outline.segments, options, strict=True)
    return list(dict.fromkeys(option.on_device for segment, option in pairs if segment.offer == offer))
