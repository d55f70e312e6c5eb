"""Attention in one kernel, whose scores never leave the registers (Dao and others, "FlashAttention", 2022)."""

from dataclasses import dataclass, replace
from math import inf, prod
from typing import Any

from dnnjit.backends.gpu.elements import evaluated, read, written
from dnnjit.backends.gpu.indexing import ONE, ZERO, argument, digits, variable
from dnnjit.backends.gpu.kernels import BATCH, COLUMN, ROW, K, Launch, Store
from dnnjit.backends.gpu.rules.attention import attention_rule, check_length, normalized
from dnnjit.backends.gpu.schedule import Schedule
from dnnjit.backends.gpu.triton import dots, patterns
from dnnjit.backends.gpu.triton.dots import LEAST_EXTENT, DotOperand
from dnnjit.backends.gpu.triton.source import TileConfig, TritonSource, TritonTarget, power_of_two
from dnnjit.backends.gpu.triton.writer import Symbol, Writer
from dnnjit.core.dtypes import BOOL, F16, F32, S32, S64, DType
from dnnjit.core.view import ceil_div
from dnnjit.expr import functions
from dnnjit.expr.node import Expr
from dnnjit.expr.primitives import at_least, at_most
from dnnjit.ir.attention import LOG_SUM, Attention
from dnnjit.ir.epilogue import RESULT

WIDEST = 256  # of a head whose tiles fit in shared memory
KEY_ELEMENTS = 8192  # of a tile of k or v in 16 bits
MOST_KEYS = 64  # of a tile
QUERY_TILES = (TileConfig(64, 0, 4, 2), TileConfig(128, 0, 8, 3), TileConfig(64, 0, 4, 3), TileConfig(64, 0, 4, 1))

KEY = variable("key")
SUM, LARGEST, TOTAL = (Expr("sum", marks, F32) for marks in ((), (ZERO,), (ONE,)))


@dataclass(frozen=True)
class Flash:
    """For each BATCH and ROW, a softmax over KEY from 0 up to `keys`. Then, for each COLUMN, the stores.

    In those, LARGEST is what was taken off every score, TOTAL the sum of the weights, and SUM that of weight times `v`.
    """

    compute_type: DType
    stores: tuple[Store, ...]
    rows: Expr
    columns: Expr
    depth: Expr
    keys: Expr
    q: Expr  # of ROW and K, which runs along a head
    k: Expr  # of KEY and K
    v: Expr  # of KEY and COLUMN
    score: Expr  # of SUM, here the product of q and k
    weight: Expr  # of SUM, here e^(score - LARGEST)


def flash_rule(schedule: Schedule, form: Attention) -> None:
    """The heads that share a k are rows of one tile, so that decoding reads the cache once."""
    scores, (*outer, group, queries, columns) = form.scores, form.epilogue.shape
    keys, depth = scores.k.shape[-2:]
    if form.compute_type is not F32 or not (0 < depth <= WIDEST and 0 < columns <= WIDEST and keys):
        return attention_rule(schedule, form)
    check_length(schedule, scores)
    batch, (query, head) = digits(BATCH, outer), digits(ROW, (queries, group))
    row = [*batch, head, query]
    seen = length = read(scores.length, batch, integer=True) if scores.length else argument(keys)
    if scores.causal:
        last = query + length - argument(queries) if scores.causal == "bottom_right" else query
        seen = at_least(at_most(last + 1, length), ZERO)
    places = [*row, K], [*batch, KEY, K], [*batch, KEY, COLUMN], [*row, KEY], [*row, KEY]
    epilogues = scores.q, scores.k, scores.v, scores.modify, scores.dropout
    expressions = [evaluated(epilogue, F32, index, {RESULT: SUM})[0] for epilogue, index in zip(epilogues, places)]
    result = normalized(form, SUM, LARGEST, TOTAL)
    writes = written(form.epilogue, F32, [*row, COLUMN], {RESULT: result, LOG_SUM: LARGEST + functions.log(TOTAL)})
    grid = prod(outer), queries * group, columns
    outline: Any = Flash(F32, (), argument(grid[1]), argument(columns), argument(depth), seen, *expressions)
    schedule.launch("flash_attention", outline, writes, grid, prod(grid[:2]) * keys * (depth + columns))


def flash_choices(launch: Launch, target: TritonTarget) -> list[list[TritonSource]]:
    """Every choice takes the keys in the same steps."""
    tiles = [tile._replace(rows=power_of_two(launch.grid[1], LEAST_EXTENT, tile.rows)) for tile in QUERY_TILES]
    return [[_source(launch, target, target.fitted(tile))] for tile in dict.fromkeys(tiles)]


def _source(launch: Launch, target: TritonTarget, tile: TileConfig) -> TritonSource:
    kernel, (batches, rows, columns), w = launch.kernel, launch.grid, Writer(launch, target)
    assert isinstance(kernel, Flash)
    depth, width = (power_of_two(n, LEAST_EXTENT, WIDEST) for n in (launch.sizes[kernel.depth.payload], columns))
    is_narrow = any(dtype in patterns.HALVES for _, dtype in w.elements.values())
    step = min(MOST_KEYS, KEY_ELEMENTS // max(depth, width) // (1 if is_narrow else 2))
    zero, down = w.constant(0, S64), ceil_div(rows, tile.rows)
    # The last rows go first: they see the most keys.
    top = w.let(f"(down - 1 - tl.program_id(0) % down).to(tl.int64) * {tile.rows}", kind=S64)
    row, column = w.indices(top, w(kernel.rows), tile.rows, 0), w.indices(zero, w(kernel.columns), width, 1)
    along, across = (w.indices(zero, w(kernel.depth), depth, axis) for axis in (1, 0))
    with w.bound({BATCH: w.let("(tl.program_id(0) // down).to(tl.int64)", kind=S64), ROW: row}):
        with w.bound({K: along}):
            q = dots.factor(w, kernel.q, along, 1)
        seen = w(kernel.keys)
        stop = w.let("tl.max({})", w.guarded(seen, 0, seen.guards), shape=()) if seen.shape else seen
        stop = replace(stop, guards=())

        def swept(is_careful: bool) -> tuple[Symbol, Symbol, Symbol]:
            largest, total = (w.filled(start, F32, (tile.rows, 1)) for start in (-inf, 0))
            sums = w.filled(0, F32, (tile.rows, width))
            with w.loop(zero, stop, step) as first:
                with w.bound({KEY: (key := w.indices(first, stop, step, 1))}):
                    with w.bound({K: across}):
                        k = dots.factor(w, kernel.k, across, 0)
                    product = dots.product(w, q, k, tile.rows, depth, step)
                    with w.bound({SUM: product}):
                        score = w.guarded(w(kernel.score), -inf, [sees := w.let("{} < {}", key, seen, kind=BOOL)])
                    weight, fade = _advance(w, w.broadcast(score, product.shape), largest, total)
                    with w.bound({SUM: weight}):
                        weight = w(kernel.weight)
                with w.bound({KEY: (key := w.indices(first, stop, step, 0)), COLUMN: column}):
                    v = dots.factor(w, kernel.v, key, 0)
                _add_weighted(w, sums, fade, weight, _finite_part(w, v) if is_careful else v)
                if is_careful:
                    _add_infinite_part(w, sums, weight, sees, v)
            return sums, largest, total

        sums, largest, total = swept(False)
        if seen.shape:  # a NaN may be 0 times the v of a key that only later rows see: then the sums are taken again
            has_nan = w.guarded(w.let("({0} != {0}).to(tl.int32)", sums, kind=S32), 0, row.guards)
            with w.bound({}, f"if tl.max({has_nan}) > 0:"):
                w.assign(sums, "{}", swept(True)[0])
        ends = {SUM: replace(sums, guards=row.guards + column.guards), LARGEST: _shift(w, largest), TOTAL: total}
        with w.bound({COLUMN: column, **ends}):
            w.store(kernel.stores)
    return TritonSource(w.text(["down"]), batches * down, (down,), tile)


def _shift(w: Writer, largest: Symbol) -> Symbol:
    """While every score is -inf, nothing is taken off, so that the weights are 0 and not NaN."""
    return w.let("tl.where({0} == {1}, {2}, {0})", largest, w.constant(-inf, F32), w.constant(0, F32))


def _advance(w: Writer, score: Symbol, largest: Symbol, total: Symbol) -> tuple[Symbol, Symbol]:
    """The weights of a tile of scores, and the factor by which the earlier weights fade."""
    new = w.let("tl.maximum({}, tl.max({}, 1, keep_dims=True))", largest, score, shape=largest.shape)
    shift = _shift(w, new)
    weight, fade = (w.let("tl.exp({} - {})", each, shift) for each in (score, largest))
    w.assign(total, "tl.fma({}, {}, tl.sum({}, 1, keep_dims=True))", total, fade, weight)
    w.assign(largest, "{}", new)
    return weight, fade


def _finite_part(w: Writer, v: DotOperand) -> DotOperand:
    """With 0 in place of each NaN and infinity."""
    values, *scales = (
        w.guarded(each, 0, [w.let("tl.abs({}) < {}", each, w.constant(inf, F32), kind=BOOL)])
        for each in (v.values, *v.scales)
    )
    return v._replace(values=values, scales=tuple(scales))


def _add_infinite_part(w: Writer, sums: Symbol, weight: Symbol, sees: Symbol, v: DotOperand) -> None:
    """The terms that `_finite_part` left out, of the keys that each row sees.

    Two products count them, and add up the signs of those that are infinite. They sum to an infinity only if all of
    them are infinite and have one sign, and otherwise to NaN.
    """
    zero, one, infinity, nan = (w.constant(number, F32) for number in (0, 1, inf, float("nan")))
    values = w.guarded(dots.scaled(w, v.values, v.scales), 0, v.inside)

    def product(left: Symbol, right: Symbol) -> Symbol:
        shapes = weight.shape, (weight.shape[1], sums.shape[1])
        return dots.dot(w, *(w.broadcast(w.cast(each, F16), shape) for each, shape in zip((left, right), shapes)))

    is_left_out = w.let("tl.where(tl.abs({}) < {}, {}, {})", values, infinity, zero, one)
    sign = w.let("tl.where({0} == {1}, {2}, {3}) - tl.where({0} == -{1}, {2}, {3})", values, infinity, one, zero)
    count = product(w.guarded(one, 0, [sees]), is_left_out)
    signs = product(w.let("tl.where({} > {}, {}, {})", weight, zero, one, zero), sign)
    part = w.let("tl.where(tl.abs({0}) == {1}, {0} * {2}, {3})", signs, count, infinity, nan)
    w.assign(sums, "tl.where({0} > {1}, {2} + {3}, {2})", count, zero, sums, part)


def _add_weighted(w: Writer, sums: Symbol, fade: Symbol, weight: Symbol, v: DotOperand) -> None:
    """Against a 16-bit v, a weight goes in as two 16-bit parts, unless `fpmath` allows one."""
    dtype = v.halves[0] if v.halves else F32
    values, parts = dots.operand(w, v, dtype, (weight.shape[1], sums.shape[1])), [dots.rounded(w, weight, dtype)]
    if dtype is not F32 and not w.target.relaxed:
        parts.append(dots.rounded(w, w.let("{} - {}", weight, w.cast(parts[0], F32)), dtype))
    faded = w.let("{} * {}", sums, fade)
    found = dots.dot(w, parts[0], values, None if v.scales else faded)
    if len(parts) > 1:  # an infinity in v is in the first product already, and the second must not make it a NaN
        refined = dots.dot(w, parts[1], values, found)
        found = w.let("tl.where({0} == {0}, {0}, {1})", refined, found)
    w.assign(sums, "{}", w.let("{} + {}", faded, dots.scaled(w, found, v.scales)) if v.scales else found)
