"""Nests that run better as several: long reductions in pieces, and short rows side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import lcm, prod

from dnnjit.backends.cpu.narrowing import is_exact_in_s16
from dnnjit.backends.cpu.nest.passes import depths, ride_along
from dnnjit.core.dtypes import S64, DType
from dnnjit.core.view import View, ceil_div, pieces
from dnnjit.expr.functions import FUNCTIONS
from dnnjit.expr.node import COMPARISON_OPS, Expr, walk
from dnnjit.ir.epilogue import INTEGER_REDUCTIONS, NOWHERE, Epilogue, load, load_integer, reduced, rewrite_stores
from dnnjit.ir.families import Nest

# Elements of a row: the first hides the cost of starting one, and the second makes it a stream for the prefetcher.
WIDE_ROW, STREAM_ROW = 192, 1024
MOST_SLABS = 64
LEAST_REPEATS, LEAST_HOISTED = 32, 4096  # a value is hoisted if it repeats this often, in a map of this many elements

_COSTLY = {"div", "sqrt", *FUNCTIONS}
_ON_REALS = {
    "const",
    "number",
    "add",
    "sub",
    "mul",
    "neg",
    "abs",
    "fma",
    "select",
    "rounded",
    *COMPARISON_OPS,
    *_COSTLY,
}


def rows_together(epilogue: Epilogue, lanes: int) -> int:
    """How many of the last two axes' short rows to treat as one, so that they fill whole vectors. 1 for none."""
    *_, rows, columns = epilogue.shape
    width, unit = STREAM_ROW if rows * columns > 64 * STREAM_ROW else WIDE_ROW, lcm(columns, lanes)
    count = ceil_div(width, unit) * unit // columns
    wasteful = columns < 4 * lanes or (columns % lanes and columns < 8 * lanes)
    suited = all(
        view.strides[-2] in (0, columns * view.strides[-1]) and view.buffer is not NOWHERE for view in epilogue.views
    )
    return count if wasteful and suited and rows >= 8 * count else 1


def map_rows_together(epilogue: Epilogue, compute_type: DType, count: int) -> Iterator[Nest]:
    """An operand that is the same for every row is first written out `count` times."""
    integers = {node.payload for node in walk(epilogue.values) if node.op == "load_integer"}
    for start, groups, length in pieces(epilogue.shape[-2], count):
        views = [view.slice(-2, start * count, groups * length).split(-2, groups, length) for view in epilogue.views]
        for i, view in enumerate(views):
            if length == count and view.strides[-1] and not view.strides[-2]:
                source = view.distinct(view.rank - 2)
                is_kept = i in integers or view.dtype is S64 or epilogue.is_copy or is_exact_in_s16(epilogue)
                dtype = view.dtype if is_kept else compute_type
                yield Nest.copy(source, repeated := View.dense(source.shape, dtype))
                views[i] = repeated.broadcast(view.shape)
        yield Nest(replace(epilogue, views=tuple(views)), compute_type)


def invariants_first(epilogue: Epilogue, compute_type: DType) -> list[Nest]:
    """Hoists a costly part of a map that reads only broadcast operands into a map of its own.

    Empty if there is none.
    """
    stores, size = epilogue.stores(), prod(epilogue.shape)
    # For each node that is plain float arithmetic, the axes along which it varies.
    moves: dict[Expr, frozenset[int]] = {}
    for node in (nodes := walk(value for _, value in stores)):
        if node.op == "load" and all(node.payload.buffer is not out.buffer for out in epilogue.outputs):
            moves[node] = frozenset(axis for axis, stride in enumerate(node.payload.strides) if stride)
        elif node.op in _ON_REALS and all(arg in moves for arg in node.args):
            moves[node] = frozenset().union(*(moves[arg] for arg in node.args))
    repeated = {node for node, axes in moves.items() if prod(epilogue.shape[a] for a in axes) * LEAST_REPEATS <= size}
    tops = [arg for node in nodes if node not in repeated for arg in node.args if arg in repeated]
    nests, found = [], dict[Expr, Expr]()
    for top in dict.fromkeys(tops) if size >= LEAST_HOISTED else ():
        if top.op not in COMPARISON_OPS and any(node.op in _COSTLY for node in walk([top])):
            shape = tuple(n if axis in moves[top] else 1 for axis, n in enumerate(epilogue.shape))
            own = Epilogue.of(epilogue.shape, [(once := View.dense(shape, compute_type), top)])
            nests.append(Nest(own.map(lambda view, shape=shape: view.restride(shape, view.strides)), compute_type))  # type: ignore[misc]
            found[top] = load(once)
    rest = zip(epilogue.outputs, _replaced([value for _, value in stores], found))
    return nests and [*nests, Nest(Epilogue.of(epilogue.shape, list(rest)), compute_type)]


def _replaced(roots: Sequence[Expr], found: dict[Expr, Expr]) -> list[Expr]:
    """Substitutes nodes from the top down, where `rewrite` goes from the leaves up."""
    new = dict(found)
    for node in walk(roots, found.__contains__):
        new.setdefault(node, Expr(node.op, tuple(new.get(arg, arg) for arg in node.args), node.payload))
    return [new[root] for root in roots]


def in_slabs(epilogue: Epilogue, axes: range, nbytes: int) -> Iterator[Epilogue]:
    """Splits the first axis into slabs of about `nbytes`, so that later passes find their operands in the cache."""
    reread = max(depths(epilogue.values).values()) > 1 or any(view.strides[axes[-1]] for view in epilogue.outputs)
    total = sum(view.distinct().size * view.dtype.size for view in epilogue.views)
    count = min(MOST_SLABS, total // nbytes) if axes.start and reread else 1
    length = ceil_div(epilogue.shape[0], max(count, 1))
    for first in range(0, epilogue.shape[0], length):
        yield replace(epilogue, views=tuple(v.slice(0, first, min(length, v.shape[0] - first)) for v in epilogue.views))


def in_pieces(epilogue: Epilogue, compute_type: DType, axes: range, piece: int) -> Iterator[Nest]:
    """Splits a long reduction into two stages, over runs of `piece` neighbouring terms."""
    shape = epilogue.shape
    cut = next(axis for axis in reversed(axes) if prod(shape[axis : axes.stop]) > piece)  # no piece holds it whole
    length = max(1, piece // prod(shape[cut + 1 : axes.stop]))
    runs = [(start * length, n, size) for start, n, size in pieces(shape[cut], length)]
    return _in_two_stages(epilogue, compute_type, axes, cut, runs, False)


def interleaved(epilogue: Epilogue, compute_type: DType, axes: range, count: int) -> Iterator[Nest]:
    """Piece i takes every `count`-th row from i on, so that `count` rows are reduced as one wide row."""
    runs = [(start * count, n, size) for start, n, size in pieces(epilogue.shape[axes[-1]], count)]
    return _in_two_stages(epilogue, compute_type, axes, axes[-1], runs, True)


def _reloaded(partial: View) -> Expr:
    return load(partial) if partial.dtype.is_float else load_integer(partial)


def _in_two_stages(
    epilogue: Epilogue,
    compute_type: DType,
    axes: range,
    cut: int,
    runs: Sequence[tuple[int, int, int]],
    keep_inner: bool,
) -> Iterator[Nest]:
    """The first reductions over pieces, and then over the pieces' results. Then the rest of the epilogue.

    Each run of axis `cut` is split into two digits. One numbers the pieces, and the other is reduced.
    """
    stores, shape = epilogue.stores(), epilogue.shape
    first = [node for node, depth in depths([e for _, e in stores]).items() if node.op == "reduce" and depth == 1]
    count = sum(run[1 + keep_inner] for run in runs)
    parts_shape = (*shape[:cut], count, *[1] * (axes.stop - cut - 1), *shape[axes.stop :])
    types = [S64 if node.payload in INTEGER_REDUCTIONS else compute_type for node in first]
    parts = [View.dense(parts_shape, dtype) for dtype in types]
    totals = [View.dense([1 if axis in axes else n for axis, n in enumerate(shape)], dtype) for dtype in types]
    riders = [store for store in stores if any(store[0].strides[axis] for axis in axes)]
    riders = riders if ride_along([value for _, value in riders], [value for _, value in stores]) else []
    stores = [store for store in stores if store not in riders]
    terms, done = Epilogue.of(shape, [*zip(totals, first), *riders]), 0
    for start, *digits in runs:
        inputs = [view.slice(cut, start, prod(digits)).split(cut, *digits) for view in terms.views[len(first) :]]
        inputs = [view.move(cut, cut + 1) for view in inputs] if keep_inner else inputs
        outputs = [
            part.slice(cut, done, digits[keep_inner]).insert(cut + 1).broadcast(inputs[0].shape) for part in parts
        ]
        yield Nest(replace(terms, views=(*outputs, *inputs)), compute_type, tuple(range(cut + 1, axes.stop + 1)))
        done += digits[keep_inner]
    joins = [(total, reduced(node.payload, _reloaded(part))) for total, node, part in zip(totals, first, parts)]
    yield Nest(Epilogue.of(parts_shape, joins), compute_type, tuple(axes))

    found: dict[Expr, Expr] = {node: _reloaded(total) for node, total in zip(first, totals)}
    remaining = rewrite_stores(stores, found.get)
    if any(node.op == "reduce" for node in walk(value for _, value in remaining)):
        yield Nest(Epilogue.of(shape, remaining), compute_type, tuple(axes))
        return
    for is_summary in (True, False):
        if chosen := [store for store in remaining if is_summary != any(store[0].strides[axis] for axis in axes)]:
            last = Epilogue.of(shape, chosen)
            last = last.map(lambda view: view.restride(totals[0].shape, view.strides)) if is_summary else last
            yield Nest(last, compute_type)
