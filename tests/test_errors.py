"""Bad input raises an error that names the operation and the operand, before anything is written."""

import numpy as np
import pytest
from support.arrays import Layout, is_untouched, normal, poisoned

import dnnjit as dj
from dnnjit.formulas import X

A, B = normal(3, 4), normal(4, 4)
HUGE = np.broadcast_to(np.float32(1), (10**7, 10**7))

# Each would give a (3, 4) result if it were valid.
BAD_CALLS = [
    (dj.matmul, (A, A), {}, r"a \(3, 4\) has 4 columns, but b \(3, 4\) has 3 rows"),
    (dj.matmul, (A, 2.0), {}, "b is a scalar"),
    (dj.matmul, (A, None), {}, "b is None; use an array"),
    (dj.matmul, (A, "weights"), {}, "b is 'weights'; use an array"),
    (dj.matmul, (normal(2, 3, 4), normal(3, 4, 4)), {}, "do not broadcast"),
    (dj.matmul, (A, B, normal(5)), {}, r"bias has shape \(5,\)"),
    (dj.matmul, (B, B), {}, r"out has shape \(3, 4\), but the result has \(4, 4\)"),
    (dj.matmul, (A, B), {"out_dtype": np.float64}, "out has type f32, but out_dtype is f64"),
    (dj.matmul, (A, B), {"out_dtype": "f8"}, "out_dtype has type f8; use one of"),
    (dj.matmul, (A, B), {"fpmath": "fast"}, "fpmath is 'fast'; use one of strict"),
    (dj.matmul, (A, B), {"post_ops": "relu"}, "post_ops is 'relu'; use a list"),
    (dj.matmul, (A, B), {"post_ops": ["rellu"]}, "'rellu'; use one of .*relu"),
    (dj.matmul, (A, B), {"post_ops": [()]}, "a post-op is"),
    (dj.matmul, (A, B), {"post_ops": ["add"]}, r"is written \('add', operand\)"),
    (dj.matmul, (A, B), {"post_ops": [("add", B)]}, "does not broadcast to"),
    (dj.matmul, (A, B), {"post_ops": [("clip", 0, 1, 2)]}, "too many parameters"),
    (dj.matmul, (A, B), {"post_ops": ["relu"] * 33}, "at most 32"),
    (dj.matmul, (A, B), {"dropout": 0.5}, r"use dj.Dropout"),
    (dj.matmul, (A, B), {"dropout": dj.Dropout(1.5, 0)}, "probability is 1.5; use 0 to 1"),
    (dj.matmul, (A, B), {"dropout": dj.Dropout(0.5, 0.5)}, "seed is 0.5"),
    (dj.matmul, (A, B), {"dropout": dj.Dropout(0.5, 0, mask=np.zeros(3, np.uint8))}, "mask is an array"),
    (dj.matmul, (A, dj.Quantized(B, normal(3, 4))), {}, r"b.scale has shape \(3, 4\)"),
    (dj.gemm, (A, B), {"beta": 1}, "no c"),
    (dj.gemm, (A, B), {"trans_a": True}, "inner sizes must be equal"),
    (dj.gemm, (A, B), {"trans_b": "yes"}, "trans_b is 'yes'; use True or False"),
    (dj.gemm, (A[None], B), {}, "use a matrix"),
    (dj.inner_product, (A, normal(4, 5)), {}, r"w is \(4, 5\)"),
    (dj.eltwise, (A, "rellu"), {}, "algorithm is 'rellu'; use one of"),
    (dj.eltwise, (A, "relu", "big"), {}, "alpha is 'big'; use a number"),
    (dj.eltwise, (A, X + 1, 2), {}, "a formula takes no alpha"),
    (dj.eltwise, (A.astype(np.complex64), "relu"), {}, "type complex64; use one of"),
    (dj.eltwise, (A.astype(object), "relu"), {}, "type object"),
    (dj.eltwise, (A.astype(">f4"), "relu"), {}, "native byte order"),
    (dj.eltwise, (A.astype(np.int64), "relu"), {}, "x has type s64"),
    (dj.eltwise, (np.ma.masked_less(A, 0), "relu"), {}, "masked array"),
    (dj.eltwise, ([[1, 2], [3]], "relu"), {}, "not a rectangle"),
    (dj.eltwise, (np.zeros((1,) * 13), "relu"), {}, "13 dimensions; at most 12"),
    (dj.binary, (A, B, "add"), {}, r"a \(3, 4\) and b \(4, 4\) do not broadcast"),
    (dj.binary, (A, A, "hypot"), {}, "use one of add"),
    (dj.select, (B > 0, A, A), {}, r"condition \(4, 4\)"),
    (dj.prelu, (A, normal(3)), {}, r"w \(3,\)"),
    (dj.softmax, (A, 2), {}, "axis is 2, but x has 2 dimensions; use -2 to 1"),
    (dj.log_softmax, (A, 1.0), {}, "axis is 1.0; use a whole number"),
    (dj.layer_norm, (A, normal(3)), {}, r"scale has shape \(3,\)"),
    (dj.layer_norm, (A,), {"mean": normal(3)}, "both mean and variance"),
    (dj.rms_norm, (A,), {"eps": -1}, "eps is -1; use zero or more"),
    (dj.rms_norm, (A,), {"variance": normal(4)}, r"variance has shape \(4,\)"),
]


@pytest.mark.parametrize(("function", "arguments", "options", "message"), BAD_CALLS, ids=[c[-1] for c in BAD_CALLS])
def test_a_bad_call_is_explained_and_writes_nothing(function, arguments, options, message):
    out = poisoned((3, 4))
    with pytest.raises(dj.InvalidArguments, match=f"^{function.__name__}: .*{message}"):
        function(*arguments, **options, out=out)
    assert is_untouched(out)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (poisoned((3, 4), layout=Layout(read_only=True)), "read-only"),
        (poisoned((3, 4), layout=Layout(steps=(0, 1))), "share memory"),
        (dj.pack(A), "use a writeable array"),
        (A.tolist(), "use a writeable array"),
        (np.zeros((3, 4), np.int64), "cannot have type s64"),
    ],
)
def test_a_bad_out_is_refused_even_after_a_good_one(out, message):
    dj.eltwise(A, "relu", out=poisoned((3, 4)))
    with pytest.raises(dj.InvalidArguments, match=message):
        dj.eltwise(A, "relu", out=out)


def test_sum_needs_an_out():
    with pytest.raises(dj.InvalidArguments, match="give out="):
        dj.matmul(A, B, post_ops=["sum"])


def test_a_result_larger_than_the_machine_is_refused():
    with pytest.raises(dj.InvalidArguments, match="GB"):
        dj.eltwise(HUGE, "relu")


def test_a_list_that_holds_itself_is_refused():
    post_ops = []
    post_ops.append(post_ops)
    with pytest.raises(dj.InvalidArguments, match="nested"):
        dj.matmul(A, B, post_ops=post_ops)


def test_pack_takes_only_arrays():
    with pytest.raises(dj.InvalidArguments, match=r"^pack: w is 'weights'; use an array"):
        dj.pack("weights")


def test_the_errors_are_also_pythons_own():
    assert {dj.Error, ValueError} <= set(dj.InvalidArguments.__mro__)
    assert {dj.Error, NotImplementedError} <= set(dj.Unimplemented.__mro__)


def repeated(*shape):
    return np.broadcast_to(np.float32(1), shape)


@pytest.mark.parametrize(
    "call",
    [
        lambda: dj.concat([repeated(10**13, 2)] * 2, 1),
        lambda: dj.binary(repeated(0, 2**40, 1), repeated(0, 1, 2**40), "add"),
        lambda: dj.reorder(repeated(1, 3), [2**61, 1]),
        lambda: dj.Memory(dj.Desc((0, 2**61, 2**61), "f32")),
        lambda: dj.eltwise(repeated(3), "relu", 10**5000),
        lambda: dj.config(threads=10**5000),
        lambda: dj.Desc((None, 3), "f32").resolved((-1, 3)),
        lambda: dj.plan(dj.Engine),
        lambda: dj.plan(dj.eltwise, repeated(3), "relu", out=5),
    ],
)
def test_absurd_sizes_and_values_are_refused(call):
    with pytest.raises(dj.InvalidArguments):
        call()
