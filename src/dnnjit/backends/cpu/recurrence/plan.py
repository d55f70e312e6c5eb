"""Chooses a recurrence's tiles, and whether threads split its rows, its hidden units, or neither."""

from dataclasses import replace

from dnnjit.backends.cpu.contraction.panels import Panels, panel_width
from dnnjit.backends.cpu.epilogues import BoundEpilogue, Ref, instruction_count
from dnnjit.backends.cpu.indexed import check_range
from dnnjit.backends.cpu.recurrence.kernel import Factors, Product, Recurrent
from dnnjit.backends.cpu.recurrence.team import COUNTER_BYTES, Team
from dnnjit.backends.cpu.runs import RowTiles
from dnnjit.backends.cpu.schedule import Schedule
from dnnjit.core.dtypes import F32, DType
from dnnjit.core.view import View, ceil_div, round_up
from dnnjit.ir.families import Nest
from dnnjit.ir.recurrence import Recurrence, Stage, Term
from dnnjit.jit.specs import Argument, runtime

DECODING_ROWS = 3  # a taller tile keeps the vector units too busy to decode weights as well
FEW_PASSES = 2  # weights that tiles pass over this seldom are not worth decoding into a copy
L3_WAIT = 0.02  # cycles for each byte of weights from L3 that prefetching does not hide


def plan_recurrence(schedule: Schedule, form: Recurrence) -> None:
    (steps, batch, _), target = form.stages[0].epilogue.shape, schedule.target
    if form.lengths:
        check_range(schedule, form.lengths, *form.allowed)
    is_packed = any(term.b.buffer.constant for stage in form.stages for term in stage.terms)
    if steps == 1 and (not is_packed or form.stages[0].starts_idle):  # the weights are used too little to lay them out
        schedule.add(*form.unrolled())
        return
    rows, tiles = RowTiles.of(batch, target.tile[0]), ceil_div(batch, target.tile[0])
    products = [_product(schedule, form, stage, rows.height, tiles) for stage in form.stages]
    weight_bytes = sum(p.gates * p.units * term.k_size * term.dtype.size for p in products for term in p.terms)
    compute = sum(_cycles(schedule, form, p, batch) for p in products)
    # The weights are priced as if in L2, and `step_time` adds the misses for each size of team.
    cycles = target.model.roofline(compute, weight_bytes, working_set=target.model.l2.size)
    blocks = max(product.blocks for product in products)

    def step_time(cut: tuple[int, int]) -> float:
        groups, members = cut
        work = cycles * ceil_div(tiles, groups) / tiles * ceil_div(blocks, members) / blocks
        missed = max(0, weight_bytes / members - target.model.l2.size)
        return float(work + missed * L3_WAIT + len(products) * target.model.barrier_latency * (members - 1) ** 0.5)

    threads = schedule.team(steps * cycles)
    cuts = [(g, m) for g in range(1, min(threads, tiles) + 1) for m in range(1, min(threads // g, blocks) + 1)]
    groups, members = min(cuts, key=step_time)
    team = None
    if members > 1:
        each = min(blocks // members, schedule.tasks_each(cycles / groups / members))
        counters = View.dense([groups * (members * each + 1) * COUNTER_BYTES // F32.size], F32)
        schedule.add(Nest.fill(counters, 0.0))
        team = Team(counters=Argument(0, counters.buffer), members=runtime(members), each=runtime(each))
    streams = weight_bytes / members > target.model.l2.size * 3 / 4
    stages = tuple(replace(product, streams=streams) for product in products)
    spec = Recurrent(
        compute_type=form.compute_type,
        stages=stages,
        steps=runtime(steps),
        rows=rows,
        groups=runtime(groups),
        team=team,
    )
    schedule.launch(spec, groups * members, steps * cycles)


def _cycles(schedule: Schedule, form: Recurrence, product: Product, batch: int) -> float:
    """The compute cycles of one time step."""
    vectors = round_up(product.units, product.panel) // schedule.lanes(form.compute_type)
    each = product.gates * sum(term.k_size for term in product.terms) + instruction_count(product.epilogue.values)
    return float(batch * vectors * each * schedule.model.fma_cycles)


def _factors(schedule: Schedule, compute_type: DType, term: Term, panel: int, height: int, tiles: int) -> Factors:
    """A tile decodes narrow weights where it waits for their bytes, or uses them too little to repay a copy."""
    model, passes = schedule.model, term.a.shape[0] * tiles
    held = model.l2.size if height <= DECODING_ROWS else model.l3.size // 2
    is_starved = tiles == 1 and term.b.size * compute_type.size > held
    laid = schedule.lay_out(term.b, Panels(panel, 2))
    if laid.dtype is not compute_type and not is_starved and passes > FEW_PASSES:
        schedule.add(Nest.copy(laid, wide := View.dense(laid.shape, compute_type)))
        laid = wide
    return Factors(
        a=Ref.of(term.a, 1), weights=Argument(laid.offset, laid.buffer), dtype=laid.dtype, k_size=term.b.shape[1]
    )


def _product(schedule: Schedule, form: Recurrence, stage: Stage, height: int, tiles: int) -> Product:
    (gates, _, units), target, lanes = stage.terms[0].b.shape, schedule.target, schedule.lanes(form.compute_type)
    panel = panel_width(target, lanes, units)
    terms = tuple(_factors(schedule, form.compute_type, term, panel, height, tiles) for term in stage.terms)

    # A tile takes as many strips as give it enough accumulators, or all the gates where they fit and do not divide.
    accumulators = height * panel // lanes
    spare = not target.fused or any(term.dtype is not form.compute_type for term in terms)
    fitting = max(1, (target.registers - 1 - height - spare) // accumulators)
    strips = min(ceil_div(target.model.fma_chains, accumulators), fitting)
    strips = gates if strips < gates <= fitting and gates % strips else strips
    span = min(max(1, strips // gates), ceil_div(units, panel))
    return Product(
        terms=terms,
        epilogue=BoundEpilogue.of(stage.epilogue, 1),
        gates=gates,
        units=units,
        panel=panel,
        span=span,
        strips=strips,
        streams=False,
        starts_idle=stage.starts_idle,
    )
