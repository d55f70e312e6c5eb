"""Ways to spoil a valid value."""

import array
from dataclasses import fields, replace
from decimal import Decimal
from fractions import Fraction

import ml_dtypes
import numpy as np

import dnnjit as dj
from dnnjit.core.errors import shown
from dnnjit.formulas import X

HUGE = (2**31, 2**32 + 1, 10**12, 2**39)  # as one extent, none fits the child's memory
INTEGERS = (0, 1, 2, 3, -1, -2, 7, 13, 64, 1000, 2**16, 2**24, -(2**24), *HUGE, -(2**39), 2**62, 2**63, -(2**63), 2**64)
REALS = (0.0, -0.0, 0.5, -1.5, 2.0, 1e-320, 1e39, 1e308, -1e308, np.nan, np.inf, -np.inf)
WORDS = ("", " ", "\0", "é\udc80", "x" * 5000, "1", "any", "same", "f32", "s4", "s64", "bool", "e8m0", "f64", "u8")
WORDS += ("sum", "max", "relu", "linear", "add", "pow", "abx", "aB8b", "f4,f4", "(2,)f4", "a,(")
TYPES = (np.float64, np.float16, np.int8, np.uint8, np.int32, np.int64, np.bool_, ml_dtypes.bfloat16, ml_dtypes.int4)
TYPES += (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, ml_dtypes.float4_e2m1fn)
FOREIGN_TYPES = (np.complex64, np.uint64, np.int16, object, ">f4", "U2", "M8[s]", "f4,f4", np.longdouble)


def repeated(shape, dtype=np.float32):
    """A view of one element, or of none where NumPy cannot count so many."""
    try:
        return np.broadcast_to(np.ones((), dtype), shape)
    except ValueError:
        return np.ones(0, dtype)


def nested(depth):
    value = [1.0]
    for _ in range(depth):
        value = [value]
    return value


def _loop():
    value = []
    value.append(value)
    return value


ODDITIES = (
    *(lambda value=value: value for value in (None, None, True, False, 10**5000, 1j, ..., b"ab", int, len, X, X > 0)),
    *(lambda value=value: value for value in (Fraction(1, 3), Fraction(10**400), Decimal(1), slice(2), range(10**12))),
    *(lambda value=value: value for value in (np.float32(2), np.int64(-1), np.uint64(2**63), np.True_, np.str_("a"))),
    *(lambda value=value: value for value in (np.longdouble(1), np.datetime64(1, "s"), np.dtype("f4"), (), ((),))),
    *(list, dict, set, object, _loop),
    lambda: [[1, 2], [3]],
    lambda: [None, "a"],
    lambda: [10**30, 2],
    lambda: [1] * 70,
    lambda: {1: 2},
    lambda: iter([1, 2]),
    lambda: [[[[1.0] * 1000] * 1000] * 1000] * 1000,
    lambda: nested(14),
    lambda: nested(3000),
    lambda: array.array("f", [1, 2]),
    lambda: np.array(1.5, np.float32),
    lambda: np.array(1),
    lambda: np.arange(2),
    lambda: np.ones(0, np.float32),
    lambda: np.ones((1,) * 13, np.float32),
    lambda: repeated((10**6, 10**6)),
    lambda: repeated((10**12,), np.int64),
    lambda: [repeated((10**12,))] * 2,
    lambda: dj.Desc((2, 3), "f32"),
    lambda: dj.Desc((None, 2**61), "s4", "any"),
    lambda: dj.Memory(dj.Desc((2, 3), "f32", "aB4b")),
    lambda: dj.pack(np.ones((2, 3), np.float32)),
    lambda: dj.Sparse.packed(np.eye(3, dtype=np.float32)),
    lambda: dj.Quantized(None, None),
    lambda: dj.Quantized([1, 2], 0.5),
    lambda: dj.Dropout(0.5, 1),
)


def anything(draw):
    kind = draw.choice((INTEGERS, REALS, WORDS, ODDITIES, ODDITIES, ODDITIES))
    return draw.choice(kind)() if kind is ODDITIES else draw.choice(kind)


def _unaligned(x):
    moved = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), 1)
    moved[...] = x
    return moved


def _reshaped(draw, x):
    shape = list(x.shape) or [1]
    shape[draw.randrange(len(shape))] = draw.choice((0, 1, 2, 3, 17, *HUGE))
    return np.resize(x, shape) if max(shape) < 100 else repeated(shape, x.dtype)


def _extreme(draw, x):
    if x.dtype.kind == "i":
        return np.full_like(x, draw.choice((-1, 99, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)))
    return np.full(x.shape, draw.choice(REALS)).astype(x.dtype)


def _retyped(x, dtype):
    return np.ones(x.shape, dtype) if dtype in FOREIGN_TYPES else x.astype(np.float32).astype(dtype)


def array_variant(draw, x):
    """Of a small array of numbers."""
    variants = (
        lambda: _retyped(x, draw.choice(TYPES)),
        lambda: _retyped(x, draw.choice(TYPES + FOREIGN_TYPES)),
        lambda: _reshaped(draw, x),
        lambda: _reshaped(draw, x),
        lambda: _extreme(draw, x),
        lambda: _unaligned(x),
        lambda: x[(slice(None, None, -1),) * x.ndim + (...,)],
        lambda: np.lib.stride_tricks.as_strided(x.copy(), strides=(x.itemsize,) * x.ndim) if x.dtype.kind != "V" else x,
        lambda: np.broadcast_to(x, x.shape),
        lambda: repeated(x.shape, x.dtype),
        lambda: repeated((draw.choice(HUGE), *x.shape), x.dtype),
        lambda: np.asfortranarray(x),
        lambda: x.T,
        lambda: x[None],
        lambda: x.reshape(-1),
        lambda: x[0, ...] if x.ndim and len(x) else x,
        lambda: x.tolist(),
        lambda: np.ma.masked_array(x),
        lambda: dj.pack(x),
        lambda: dj.Memory(dj.Desc(x.shape, x.dtype, draw.choice(("aBx8b", "Abx4a")) if x.ndim > 1 else None)),
        lambda: dj.Quantized(_retyped(x, draw.choice(TYPES)), 0.5, draw.choice((None, 1))),
        lambda: dj.Quantized(_retyped(x, np.int8), np.ones(x.shape[:-1] + (1,) * bool(x.ndim), np.float32)),
    )
    with np.errstate(all="ignore"):
        return draw.choice(variants)()


def is_plain(value):
    return type(value) is np.ndarray and value.size < 10**5 and value.ndim < 9 and value.dtype in (np.float32, *TYPES)


def mutated(draw, value, depth=0):
    """`value`, with one part of it changed. Most changes keep the part's kind, so that they pass the first checks."""
    if draw.random() < 0.3 or depth > 8:
        return anything(draw)
    if is_plain(value):
        return array_variant(draw, value)
    if isinstance(value, dj.Quantized | dj.Dropout):
        name = draw.choice(fields(value)).name
        return replace(value, **{name: mutated(draw, getattr(value, name), depth + 1)})
    if type(value) is dict and value:
        key = draw.choice(list(value))
        rest = {name: item for name, item in value.items() if name != key}
        return rest if draw.random() < 0.15 else value | {key: mutated(draw, value[key], depth + 1)}
    if type(value) in (list, tuple) and value:
        items, place = list(value), draw.randrange(len(value))
        item = items[place]
        items[place : place + 1] = draw.choice(([], [item] * 2, *[[mutated(draw, item, depth + 1)]] * 6))
        return type(value)(items)
    for kind, others in ((bool, (True, False, 2)), (int, INTEGERS), (float, REALS), (str, WORDS)):
        if type(value) is kind:
            return draw.choice(others)
    return anything(draw)


def each_leaf(value, change, depth=0):
    if depth > 8 or (type(value) is list and len(value) > 99):
        return value
    if type(value) in (list, tuple):
        return type(value)(each_leaf(item, change, depth + 1) for item in value)
    if type(value) is dict:
        return {name: each_leaf(item, change, depth + 1) for name, item in value.items()}
    if isinstance(value, dj.Quantized | dj.Dropout):
        return type(value)(**each_leaf(vars(value), change, depth))
    return change(value)


def resized(draw, value):
    """With some extents changed in every array and option alike, so that a call stays consistent."""
    extents = set()
    each_leaf(value, lambda x: extents.update(x.shape if type(x) is np.ndarray else [x] * (type(x) is int)))
    extents = sorted(extents) or [1]
    choices = draw.choice(((0, 1, 1, 2, 17, 33), *[(0, 0, 1, 1000, 10**4, 10**6, *HUGE)] * 2))
    new = {old: draw.choice(choices) for old in draw.choices(extents, k=draw.choice((1, 1, 2, 3)))}
    with_options = draw.random() < 0.7

    def change(x):
        if type(x) is np.ndarray and new.keys() & set(x.shape):
            shape = [new.get(n, n) for n in x.shape]
            return np.resize(x, shape) if max(shape) < 100 else repeated(shape, x.dtype)
        return new.get(x, x) if type(x) is int and with_options else x

    return each_leaf(value, change)


def mutated_text(draw, text, pieces):
    """With a number, a character or a stretch replaced, dropped or repeated."""
    for _ in range(draw.choice((1, 1, 2, 3))):
        digits = [i for i, character in enumerate(text) if character.isdigit()]
        if digits and draw.random() < 0.5:
            start = draw.choice(digits)
            new = draw.choice([*map(str, INTEGERS), *map(str, REALS), "9" * 18, "9" * 5000, "²", "٣"])
            text = text[:start] + new + text[start + 1 :].lstrip("0123456789")
            continue
        start = draw.randint(0, len(text))
        stop = start + draw.choice((0, 1, 1, 2, 5, len(text)))
        new = draw.choice(("", text[start:stop] * 2, draw.choice(pieces), draw.choice(':x+,=*.-_\0é \\"')))
        text = text[:start] + new + text[stop:]
    return text


def brief(value, depth=0):
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if depth < 4 and type(value) in (list, tuple):
        return f"[{', '.join(brief(item, depth + 1) for item in value[:12])}]"
    if depth < 5 and (type(value) is dict or isinstance(value, dj.Quantized | dj.Dropout)):
        items = (value if type(value) is dict else vars(value)).items()
        return f"{{{', '.join(f'{name}={brief(item, depth + 1)}' for name, item in items if item is not None)}}}"
    return ascii(shown(value))[1:-1]
