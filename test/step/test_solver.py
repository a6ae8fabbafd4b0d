"""The solver against brute force, and the model of a step's peak against a step that is played through."""

from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st
from properties import quick

from ac_compile.step import Fixed, Host, Option, Outline, Remaking, Room, Segment, StepPlan, solver

sizes = st.integers(0, 20)
options = st.builds(lambda held, more, time: Option(held + more, held, time), sizes, sizes, st.integers(1, 9))
menus = st.lists(options, min_size=1, max_size=3)
segments = st.builds(lambda menu, around, after: Segment(Fixed(*menu), around, after), menus, sizes, sizes)
outlines = st.builds(Outline, st.lists(segments, min_size=1, max_size=5).map(tuple), sizes)


def played_peak(outline, chosen):
    """Runs the forward and the backward, keeping a stack of what is held."""
    held, heights = [], [outline.before]
    for segment, option in zip(outline.segments, chosen, strict=True):
        heights.append(sum(held) + segment.around + option.peak)
        held.append(option.held)
        heights.append(sum(held) + segment.after)
    return max(heights)


def every_choice(outline):
    return list(product(*(segment.offer.options(False) for segment in outline.segments)))


@seed(0)
@quick(300)
@given(outlines, st.integers(0, 120))
def test_it_finds_the_least_time_of_all_plans_that_fit(outline, limit):
    fitting = [each for each in every_choice(outline) if played_peak(outline, each) <= limit]
    plan = solver.solve(outline, limit)
    assert plan.peak == played_peak(outline, plan.options) and plan.fits == bool(fitting)
    if fitting:
        assert plan.seconds == min(sum(option.seconds for option in each) for each in fitting)


@seed(1)
@quick(200)
@given(outlines, st.integers(40, 160), st.data())
def test_a_segment_may_take_all_of_its_room(outline, limit, data):
    if (plan := solver.solve(outline, limit)).fits:
        place = data.draw(st.integers(0, len(plan.options) - 1))
        room, chosen = plan.room_for([place]), list(plan.options)
        chosen[place] = Option(*(size if size > 1 else 0 for size in room))
        assert played_peak(outline, chosen) <= limit


def played_with_offload(outline, chosen):
    """A segment's tensors leave as the next but one begins, or the next if the step waits for them."""
    held, heights = [], [outline.before]
    for place, (segment, option) in enumerate(zip(outline.segments, chosen, strict=True)):
        for earlier, left in enumerate(chosen[:place]):
            held[earlier] -= left.host * (earlier + 2 - left.waits == place)
        heights.append(sum(held) + segment.around + option.peak)
        held.append(option.held)
        heights.append(sum(held) + segment.after)
    return max(heights)


@seed(2)
@quick(300)
@given(
    outlines, st.integers(20, 90), st.builds(Host, st.integers(1, 60), st.integers(1, 4), st.integers(1, 20))
)
def test_it_finds_the_least_time_with_any_number_of_first_segments_offloaded(outline, limit, host):
    outline = Outline(tuple(replace(each, movable=0) for each in outline.segments), outline.before, host)
    waits = [each for count in range(len(outline.segments)) for each in product((False, True), repeat=count)]
    plans = [
        StepPlan(outline, each).offloading(dict(enumerate(w)))
        for each in every_choice(outline)
        for w in waits
    ]
    within = [each for each in plans if played_with_offload(outline, each.options) <= limit]
    fitting = [each for each in within if sum(host.taken_by(o.host) for o in each.options) <= host.nbytes]
    plan = solver.solve(outline, limit)
    assert plan.peak == played_with_offload(outline, plan.options) and plan.fits == bool(fitting)
    assert plan.host <= host.nbytes
    if fitting:
        assert plan.seconds == pytest.approx(min(each.seconds for each in fitting))


class Compiling(Fixed):
    """Stands for a graph. Building an option may show that it takes more, or fail."""

    needs_building = True

    def __init__(self, *options, really=None):
        super().__init__(*options)
        self.really, self.built = really or {}, []

    def build(self, option, room, negligible):
        self.built.append(option)
        found = self.really.get(option, option)
        self._options = [
            found if each == option else each for each in self._options if found or each != option
        ]
        return found or self.lowest()


def stack_of(offer, count, **fields):
    return Outline((Segment(offer, **fields),) * count)


KEEP, HALF, DROP = Option(12, 10, 1.0), Option(12, 5, 1.5), Option(11, 1, 2.0)


def test_late_segments_keep_their_activations_first():
    plan = solver.solve(stack_of(Fixed(KEEP, DROP), 3), 31)
    assert plan.options == (DROP, KEEP, KEEP) and plan.peak == 23
    assert replace(plan, limit=30).room_for([0]) == Room(30, 8)
    assert plan.room_for([1, 2]) == Room(16, 14)


def test_only_what_is_chosen_is_built():
    offer = Compiling(KEEP, HALF, DROP)
    assert solver.choose(stack_of(offer, 4), 15).options == (DROP,) * 3 + (KEEP,) and not offer.built
    solver.solve(stack_of(offer, 4), 15)
    assert set(offer.built) == {DROP, KEEP}


@pytest.mark.parametrize("really", [None, Option(40, 30, 1.0)], ids=["fails", "takes more"])
def test_the_step_fits_without_an_option_that_was_not_as_offered(really):
    offer = Compiling(KEEP, HALF, DROP, really={KEEP: really})
    plan = solver.solve(stack_of(offer, 3), 32)
    assert plan.fits and KEEP not in plan.options


def test_a_graph_gets_three_plans_at_most_and_none_that_saves_next_to_nothing():
    offer = Compiling(*(Option(held, held, 1 + 4 / held) for held in (32, 16, 8, 4, 2, 1)))
    for limit in range(12, 400, 7):
        plan = solver.choose(stack_of(offer, 12), limit)
        assert plan.fits and len(set(plan.options)) <= 3
    nearly_equal = Compiling(Option(2, 2, 1.0), Option(1, 1, 1.001))
    assert len(set(solver.choose(stack_of(nearly_equal, 12), 18).options)) == 1


def test_outputs_are_made_again_only_as_far_as_the_limit_asks():
    outline = stack_of(Fixed(Option(30, 10, 1.0)), 40, output=10)
    assert solver.solve(outline, 420).remaking is None
    slots = [solver.solve(outline, limit).remaking.slots for limit in (400, 200, 100)]
    assert slots == [35, 15, 5]
    assert not StepPlan(outline, (Option(30, 10),) * 40, Remaking(range(40), 16), 200).fits
    assert not solver.solve(outline, 50).fits


def test_what_is_copied_depends_on_what_the_link_can_hide():
    def chosen(nbytes, speed):
        outline = replace(stack_of(Fixed(KEEP, HALF, DROP), 20, movable=0), host=Host(nbytes, 1, speed))
        return [(option.held, option.host) for option in solver.solve(outline, 25).options]

    assert chosen(1000, 100.0) == [(10, 10)] * 18 + [(10, 0)] * 2
    assert chosen(1000, 8.0)[:10] == [(5, 5)] * 10
    assert chosen(1000, 0.01)[:19] == [(1, 1)] * 5 + [(1, 0)] * 14
    assert sum(host for _, host in chosen(60, 100.0)) in range(55, 61)


def test_a_plan_that_is_searched_for_offload_fits_beside_what_stays_on_the_device():
    class Searching(Fixed):
        def within(self, rooms):
            return [*(Option(room.peak, 4, 1.0) for room in rooms), self.lowest()]

    stem = Segment(Fixed(Option(7, 7)))
    blocks = stack_of(Searching(Option(99, 50, 0.9), Option(20, 2, 9.0)), 6, movable=0).segments
    plan = solver.solve(Outline((stem, *blocks, Segment(Fixed(Option(1, 1)))), host=Host(1000, 1, 99.0)), 30)
    assert [option.peak for option in plan.options[1:-1]] == [23] * 6


def test_a_thousand_segments_get_a_plan_that_uses_the_limit():
    outline = Outline(tuple(Segment(Fixed(KEEP, DROP)) for _ in range(1000)))
    assert 0.99 * 5000 < solver.solve(outline, 5000).peak <= 5000
