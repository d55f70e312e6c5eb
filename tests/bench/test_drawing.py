"""The random problems of `dnnjit bench --random`."""

from dnnjit.bench import drawing
from dnnjit.bench.syntax.cases import parse


def test_each_draw_is_one_case_and_all_kinds_come_up():
    cases = [parse(drawing.problem(7, number)) for number in range(2000)]
    assert {len(own) for own in cases} == {1}
    kinds = {(case.driver, case.is_forward) for (case,) in cases}
    assert len({driver for driver, _ in kinds}) == 20
    assert sum(not is_forward for _, is_forward in kinds) == 14
    assert len({str(case) for (case,) in cases}) > 1990


def test_the_seed_alone_decides():
    assert drawing.problem(1, 5) == drawing.problem(1, 5) != drawing.problem(2, 5)


def test_drawn_problems_join_the_given_ones(bench):
    status, text = bench("--mode=L", "--random=3", "--seed=4", "--eltwise", "8")
    assert status == 0 and "listed:4" in text and str(parse(drawing.problem(4, 2))[0]) in text
