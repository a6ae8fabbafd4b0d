"""Random programs: every candidate computes what the original does, whichever rows it follows."""

import os

import pytest
from batch_programs import ALONG_THE_ROWS, ENDS, STEPS, inputs_of, program_of, tiny_tiles
from hypothesis import given
from hypothesis import strategies as st
from joints import KINDS, capture, check_candidates
from programs import build, programs
from properties import quick

seeded = quick(int(os.environ.get("TILED_PROGRAMS", "4")), derandomize=True)


@pytest.fixture(autouse=True)
def every_tensor_is_worth_tiling():
    with tiny_tiles():
        yield


@pytest.mark.parametrize("kind", KINDS)
@seeded
@given(st.lists(st.sampled_from(list(STEPS)), min_size=3, max_size=5), st.sampled_from(list(ENDS)))
def test_programs_of_row_wise_and_mixing_ops(kind, steps, end):
    check_candidates(capture(program_of(steps, end), *inputs_of(), kind=kind))


@pytest.mark.parametrize("step", ALONG_THE_ROWS)
def test_ops_that_change_the_length_of_an_axis_or_move_along_it(step):
    _, runs = check_candidates(capture(program_of([step], "some labels"), *inputs_of()))
    assert runs


@seeded
@given(programs)
def test_programs_with_mutation_and_draws(statements):
    module, leaf, extra = build(statements)
    check_candidates(capture(module, leaf.clone(), extra))
