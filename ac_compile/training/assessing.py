"""Works out what a step took, and what it might have taken if some guess had gone the other way."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import replace
from itertools import accumulate

from ..graph import Code
from ..plan import Plan
from ..segments.forecast import SLACK, Forecast
from ..segments.offers import built
from ..step import Memory, Offer, Option, Precedent, StepPlan, verdict
from ..watch import Footprint, Functions, Sharding, footprint_of, sharding_of
from . import messages
from .models import Models
from .step import Outcome, Step

MOST_OUTCOMES = 1024  # One for each batch size and length.


class Assessor:
    """For one run. It takes time for each eager operator, so a step like an earlier one is looked up."""

    def __init__(self, models: Models) -> None:
        self.functions = Functions()
        self._models = models
        self._shown: weakref.WeakKeyDictionary[Precedent, tuple[StepPlan, list[Plan]]] = (
            weakref.WeakKeyDictionary()
        )

    def look_up(self, step: Step) -> Outcome | None:
        return step.history.outcomes.get(_likeness(step)) if step.precedents else None

    def forget(self, step: Step) -> None:
        step.history.outcomes.pop(_likeness(step), None)

    def assess(self, step: Step) -> Outcome:
        found = [(_as_run(step, memory), memory) for memory in self._memories(step)]
        ran, memory = min(found, key=lambda pair: pair[0].peak)  # Each is worked out from above.
        precedents = sorted(step.precedents, key=lambda each: (len(each.calls), each.memory.eager_peak[1]))
        roomy = [each for each in precedents if each.had_room_for(ran)]
        if not roomy:
            ran = step.limit.applied_to(ran)
            return Outcome(ran, messages.plans_of(ran), memory, None)
        precedent = next((each for each in roomy if each.plan.surrounds(ran)), roomy[-1])
        ran = replace(ran, limit=precedent.plan.limit)
        is_as_planned = _ways(precedent.plan) == _ways(ran)
        plans = self.plans_of(precedent) if is_as_planned else messages.plans_of(ran)
        if not precedent.suits(step.sizes, step.segments.calls):
            return Outcome(ran, plans, memory, None)
        if len(step.history.outcomes) < MOST_OUTCOMES:
            # The precedent's memory stands for it, as a footprint has figures for every operator.
            step.history.outcomes[_likeness(step)] = Outcome(ran, plans, precedent.memory, precedent)
        return Outcome(ran, plans, memory, precedent)

    def plans_of(self, precedent: Precedent) -> list[Plan]:
        """The same objects for all the steps that it serves, so that each is recorded once."""
        if precedent not in self._shown or self._shown[precedent][0] is not precedent.plan:
            self._shown[precedent] = precedent.plan, messages.plans_of(precedent.plan)
        return self._shown[precedent][1]

    def hangs_on_a_guess(self, step: Step, ran: StepPlan) -> bool:
        """Whether it might fit, if its eager code takes only what it surely does."""
        if not (step.judgement.measures_functions or verdict.repeats_every_block(ran)):
            return False
        at_best = footprint_of(step.recording, step.segments.places, self._sharding(), step.freed, None)
        return verdict.might_fit(replace(_as_run(step, at_best), limit=ran.limit), step.limit)

    def hangs_on_results(self, step: Step, ran: StepPlan) -> bool:
        """Whether it is over only if the caller keeps the logits, or whatever else comes with the loss."""
        if step.limit.admits(ran) or not step.recording.has_returned_loss:
            return False
        at_best = replace(_as_run(step, self._footprint(step, keeps_results=False)), limit=ran.limit)
        return at_best.peak < ran.peak - SLACK and verdict.might_fit(at_best, step.limit)

    def _memories(self, step: Step) -> list[Memory]:
        found: list[Memory] = []
        forecast, recording = step.segments.forecast, step.recording
        is_all_of_it = step.segments.events_of_forecast == len(recording.events)
        if forecast and is_all_of_it and self._sharding() == Sharding():
            unforeseen = recording.copied + _beyond_forecast(step, forecast)
            found.append(replace(forecast, throughout=forecast.throughout + unforeseen))
        return [*found, self._footprint(step)]

    def _footprint(self, step: Step, keeps_results: bool = True) -> Footprint:
        places, appetites = step.segments.places, self.functions.appetites
        return footprint_of(step.recording, places, self._sharding(), step.freed, appetites, keeps_results)

    def _sharding(self) -> Sharding:
        return sharding_of(self._models.roots if self._models.is_sharded else [])


def alternatives_to(step: Step, ran: StepPlan) -> verdict.Alternatives:
    segments = step.segments
    divided = {graph.whole: graph.uncompiled for graph, _ in segments.layouts}
    options = list(ran.options)
    for place, call in enumerate(segments.calls):
        if call.is_compiled:
            uncompiled = divided.get(call.kind, call.kind.uncompiled)
            options[place] = uncompiled.at_best(dict(call.sizes), are_freed=bool(step.freed))
    return verdict.Alternatives(options, segments.held_by_pieces, segments.broken)


def _beyond_forecast(step: Step, forecast: Forecast) -> int:
    """What was expected to leave the device and could not, and copies that the user's hooks make."""
    places = step.segments.places
    if all(place.movable is None for place in places):
        return 0
    links, _ = forecast.links_at(forecast.sizes)
    pairs = ((link.movable, place.movable) for link, place in zip(links, places, strict=False))
    missing = (expected - found for expected, found in pairs if expected is not None and found is not None)
    return max(accumulate(missing, initial=0)) + max(place.excess for place in places)


def _likeness(step: Step) -> tuple[tuple[Precedent, ...], Hashable]:
    segments, recording = step.segments, step.recording
    moves = hash(
        (frozenset(segments.offloaded.items()), *((each.movable, each.is_taken) for each in segments.places))
    )
    ways = hash((tuple(call.sizes for call in segments.calls), tuple(segments.ways), segments.remaking))
    course = recording.digest, recording.let_go, ways, moves, hash(step.freed), len(step.forwards)
    return tuple(step.precedents), course


def _ways(plan: StepPlan) -> list[tuple[object, bool]]:
    return [(option.way, option.host > 0) for option in plan.options]


def _as_run(step: Step, memory: Memory) -> StepPlan:
    outline = step.limit.with_host(memory.outline(step.segments.calls))
    pairs = zip(outline.segments, step.segments.ways, strict=True)
    options = tuple(_option_for(segment.offer, way) for segment, way in pairs)
    return StepPlan(outline, options, step.segments.remaking).offloading(step.segments.offloaded)


def _option_for(offer: Offer, way: object) -> Option:
    if isinstance(way, Code):
        return built(way)
    return next((option for option in offer.options(is_last=False) if option.way is way), offer.lowest())
