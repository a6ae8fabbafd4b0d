"""Where a pass is divided, so that no fused kernel passes its peak."""

from ac_compile.inductor.stages import Kernel, stage_starts

PRODUCT = Kernel(True, made=16, freed=0, shared=0)
SUM, SCALED = Kernel(False, made=16, freed=32, shared=0), Kernel(False, made=16, freed=0, shared=0)


def test_an_op_that_would_allocate_before_earlier_ones_have_freed_starts_a_stage():
    assert stage_starts([PRODUCT, PRODUCT, SUM, SCALED]) == [True, True, False, True]


def test_so_does_one_that_could_not_write_over_its_input():
    first, second = Kernel(False, 16, 16, 0), SUM._replace(shared=32)
    assert stage_starts([PRODUCT] * 3 + [first, second])[3:] == [False, True]
    assert stage_starts([PRODUCT] * 3 + [first, SUM])[3:] == [False, False]


def test_below_the_peak_nothing_is_divided():
    assert stage_starts([PRODUCT, PRODUCT, SUM, SCALED, PRODUCT])[2:4] == [False, False]
