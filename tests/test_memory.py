"""Desc and Memory."""

import pickle
from math import prod

import numpy as np
import pytest
from support import images, oracles
from support.arrays import normal, poisoned, wide
from support.checks import assert_close, assert_equal

import dnnjit as dj

SHAPE = (3, 19, 5, 6)

# For each tag: the first two axes of SHAPE once padded, how the four are split, and the order of the pieces in memory.
BLOCKED = {
    "nChw16c": ((3, 32), (3, 2, 16, 5, 6), (0, 1, 3, 4, 2)),
    "aBcd8b": ((3, 24), (3, 3, 8, 5, 6), (0, 1, 3, 4, 2)),
    "Ohwi4o": ((4, 19), (1, 4, 19, 5, 6), (0, 3, 4, 2, 1)),
    "OIhw8i2o": ((4, 24), (2, 2, 3, 8, 5, 6), (0, 2, 4, 5, 3, 1)),
    "ABcd2b2a4b": ((4, 24), (2, 2, 3, 2, 4, 5, 6), (0, 2, 5, 6, 3, 1, 4)),
}


def desc(layout, shape=SHAPE, dtype=np.float32):
    return dj.Desc(shape, dtype, layout)


def stored(values, tag):
    """The elements of a buffer that holds `values` under a blocked tag."""
    (images, channels), pieces, order = BLOCKED[tag]
    padded = np.pad(values, [(0, images - SHAPE[0]), (0, channels - SHAPE[1]), (0, 0), (0, 0)])
    return padded.reshape(pieces).transpose(order).ravel()


def poisoned_memory(description):
    """A `Memory`, and its guarded buffer of f32."""
    buffer = poisoned((description.nbytes // 4,))
    return dj.Memory(description, buffer), buffer


@pytest.mark.parametrize(
    ("tag", "strides"),
    [("nchw", (570, 30, 6, 1)), ("nhwc", (570, 1, 114, 19)), ("acdb", (570, 1, 114, 19)), ("hwio", (1, 3, 342, 57))],
)
def test_a_plain_tag_is_its_strides(tag, strides):
    assert (desc(tag).strides, desc(tag).padded_shape, desc(tag).nbytes) == (strides, SHAPE, 4 * prod(SHAPE))
    assert desc(tag) == desc(strides)
    assert hash(desc(tag)) == hash(desc(strides))


@pytest.mark.parametrize("tag", BLOCKED)
def test_a_blocked_tag_pads_its_axes(tag):
    padded = (*BLOCKED[tag][0], *SHAPE[2:])
    assert (desc(tag).padded_shape, desc(tag).nbytes) == (padded, 4 * prod(padded))
    assert pickle.loads(pickle.dumps(desc(tag))) == desc(tag)


def test_equality_follows_shape_type_and_layout():
    assert desc("nChw16c") == desc("aBcd16b")
    others = [desc("nChw8c"), desc("nchw"), desc("nChw16c", (3, 20, 5, 6)), desc("nChw16c", dtype=np.int32)]
    assert desc("nChw16c") not in others


def test_sizes():
    assert desc("nChw16c", (0, 19, 5, 6)).nbytes == 0
    assert desc("ab", (4, 6), "s4").nbytes == 12
    assert desc("abcdefghijlk", (2,) * 12).strides[-3:] == (4, 1, 2)


@pytest.mark.parametrize("layout", ["nhw", "abcc", "aBcd", "abcd8b", "aBcd0b", "aBcd8e", "", (1, 2), 7])
def test_a_bad_layout_is_refused(layout):
    with pytest.raises(dj.InvalidArguments):
        desc(layout)


def test_reshape_and_permute():
    assert desc("nchw").reshape((57, 30)) == desc("ab", (57, 30))
    assert desc("nChw16c").reshape((3, 19, 30)) == desc("nCw16c", (3, 19, 30))
    assert desc("aBcd8b").permute((1, 0, 2, 3)) == desc("bAcd8a", (19, 3, 5, 6))
    for impossible in [(57, 30), (3, 19, 31)]:
        with pytest.raises(dj.InvalidArguments):
            desc("nhwc").reshape(impossible)


@pytest.mark.parametrize("tag", BLOCKED)
def test_reorder_writes_blocks_and_zeroes_their_padding(isa, tag):
    x, (memory, buffer) = normal(*SHAPE), poisoned_memory(desc(tag))
    assert dj.reorder(x, out=memory) is memory
    assert_equal(buffer, stored(x, tag))
    assert_equal(dj.reorder(memory, "nhwc"), x)


@pytest.mark.parametrize("tag", BLOCKED)
def test_reorder_between_blocked_tags_gives_a_memory(tag):
    x = normal(*SHAPE)
    memory = dj.reorder(dj.reorder(x, "nChw16c"), tag)
    assert isinstance(memory, dj.Memory)
    assert memory.desc == desc(tag)
    assert_equal(np.frombuffer(memory.buffer, np.float32), stored(x, tag))
    assert_equal(np.asarray(memory), x)


@pytest.mark.parametrize("tag", BLOCKED)
def test_zero_padding_leaves_the_values(tag):
    memory, buffer = poisoned_memory(desc(tag))
    buffer[:] = 1
    memory.zero_padding()
    assert_equal(buffer, stored(np.ones(SHAPE), tag))


def test_strides_may_leave_gaps():
    x, buffer = normal(3, 5), poisoned((3, 8))
    dj.reorder(x, out=dj.Memory(desc((8, 1), x.shape), buffer))
    assert_equal(buffer, np.pad(x, [(0, 0), (0, 3)], constant_values=np.nan))


@pytest.mark.parametrize("tag", ["nhwc", "nChw8c"])
def test_a_sub_memory_shares_its_parents_buffer(tag):
    x = normal(*SHAPE)
    whole = dj.reorder(x, out=dj.Memory(desc(tag)))
    part, window = dj.Memory(desc(tag).sub_memory((2, 8, 3, 4), (1, 8, 2, 1)), whole.buffer), np.s_[1:, 8:16, 2:, 1:5]
    assert_equal(part, x[window])
    dj.eltwise(part, "abs", out=part)
    x[window] = abs(x[window])
    assert_equal(whole, x)
    with pytest.raises(dj.InvalidArguments):
        desc(tag).sub_memory((2, 8, 3, 4), (2, 8, 2, 1))


def test_a_short_buffer_is_refused():
    with pytest.raises(dj.InvalidArguments, match="buffer"):
        dj.Memory(desc("nChw16c"), normal(*SHAPE))


W = normal(19, 19, 3, 3)
# An operation that keeps the shape, and its oracle.
OPERATIONS = {
    "eltwise": (lambda x, out: dj.eltwise(x, "exp", out=out), lambda x: (np.exp(wide(x)), 0)),
    "binary": (lambda x, out: dj.binary(x, x, "mul", out=out), lambda x: (wide(x) ** 2, 0)),
    "post-op": (lambda x, out: dj.eltwise(x, "abs", post_ops=[("add", x)], out=out), lambda x: (abs(x) + x, 0)),
    "softmax": (lambda x, out: dj.softmax(x, 1, out=out), lambda x: oracles.softmax(x, 1)),
    "layer_norm": (lambda x, out: dj.layer_norm(x, out=out), oracles.layer_norm),
    "sum": (lambda x, out: dj.sum([x, x], out=out), lambda x: (2 * x, 0)),
    "matmul": (lambda x, out: dj.matmul(x, np.eye(6, dtype=np.float32), out=out), lambda x: (x, 0)),
    "conv": (
        lambda x, out: dj.conv(x, dj.reorder(W, "OIhw8i8o"), padding=1, algorithm="direct", out=out),
        lambda x: images.conv(x, W, padding=1),
    ),
    "pool": (
        lambda x, out: dj.pool(x, "max", 3, stride=1, padding=1, out=out),
        lambda x: images.pool(x, "max", 3, stride=1, padding=1),
    ),
}


@pytest.mark.parametrize("tag", ["nChw16c", "ABcd2b2a4b"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_memory_is_any_operand_and_any_out(name, tag):
    (function, oracle), x, (out, buffer) = OPERATIONS[name], normal(*SHAPE), poisoned_memory(desc(tag))
    assert function(dj.reorder(x, "nChw16c"), out) is out
    assert_close(np.asarray(out), *oracle(x))
    assert_equal(buffer, stored(np.asarray(out), tag))


def test_out_may_be_the_memory_that_is_read():
    x = normal(*SHAPE)
    memory = dj.reorder(x, "nChw16c")
    assert_close(np.asarray(dj.softmax(memory, 1, out=memory)), *oracles.softmax(x, 1))
