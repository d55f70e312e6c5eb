"""What `vjp` and a `Memory` keep is safe from later writes, and from a tensor's change of storage."""

import numpy as np
import pytest
from support.checks import assert_equal

import dnnjit as dj

IMAGE, FILTERS = (2, 4, 5, 5), (4, 4, 3, 3)
CALLS = {
    "matmul": (dj.matmul, [(3, 4), (4, 5), (5,)], {}),
    "large": (dj.matmul, [(3, 200), (200, 100)], {}),
    "fused": (dj.matmul, [(3, 4), (4, 5)], {"post_ops": ["relu"]}),
    "two steps": (dj.matmul, [(3, 4), (4, 5)], {"post_ops": ["gelu_erf", ("mul", np.ones(5, np.float32))]}),
    "gemm": (dj.gemm, [(3, 4), (4, 5), (3, 5)], {"beta": 2}),
    "inner_product": (dj.inner_product, [(3, 4), (5, 4), (5,)], {}),
    "conv": (dj.conv, [IMAGE, FILTERS, (4,)], {}),
    "deconv": (dj.deconv, [IMAGE, FILTERS], {}),
    "max": (dj.pool, [IMAGE], {"algorithm": "max", "kernel": 2}),
    "add": (dj.binary, [(3, 4), (4,)], {"algorithm": "add"}),
    "mul": (dj.binary, [(3, 4), (4,)], {"algorithm": "mul"}),
    "softmax": (dj.softmax, [(3, 4)], {}),
    "layer_norm": (dj.layer_norm, [(3, 4), (4,), (4,)], {"return_stats": True}),
    "attention": (dj.attention, [(1, 1, 3, 4)] * 3, {}),
    "graph": (dj.compile(lambda x, w: dj.eltwise(x @ w, "tanh")), [(3, 4), (4, 5)], {}),
}


def drawn(shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def gradients(op, operands, options, wrt, is_written):
    options = options | {name: [step if isinstance(step, str) else (step[0], step[1] * 2) for step in chain]
                         for name, chain in options.items() if name == "post_ops"}  # fmt: skip
    result, back = dj.vjp(op, *operands, wrt=wrt, **options)
    results = result if isinstance(result, tuple) else (result,)
    factors = [step[1] for step in options.get("post_ops", ()) if isinstance(step, tuple)]
    for array in (*operands, *results, *factors) if is_written else ():
        array[...] = -7
    return back(drawn([results[0].shape])[0])


@pytest.mark.parametrize("name", CALLS)
def test_back_gives_the_gradient_at_the_values_that_vjp_saw(name):
    op, shapes, options = CALLS[name]
    for wrt in (0, len(shapes[:2]) - 1):
        want, got = (gradients(op, drawn(shapes), options, wrt, is_written) for is_written in (False, True))
        assert_equal(got[0], want[0])


@pytest.mark.parametrize("name", ["matmul", "fused", "softmax", "graph"])
@pytest.mark.parametrize("is_captured", [False, True])
def test_so_does_it_inside_a_graph(name, is_captured):
    (op, shapes, options), operands = CALLS[name], drawn(CALLS[name][1])
    graph = dj.compile(lambda given: gradients(op, given or operands, options, 0, True))
    (got,), (want,) = graph([] if is_captured else operands), gradients(op, drawn(shapes), options, 0, False)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)
    assert (operands[0] == -7).all()


def test_a_graph_copies_nothing_that_is_written_only_afterwards():
    x, w = drawn([(3, 4), (4, 4)])

    @dj.compile
    def step(x):
        y, back = dj.vjp(dj.matmul, x, w)
        dx, dw = back(y)
        w[...] -= dw
        return dx

    assert "reorder" not in step.explain(x)


def test_tensors_wrappers_and_broadcast_operands_are_kept():
    torch = pytest.importorskip("torch")
    ones = np.ones((2, 2), np.float32)
    tensor, scale, row, memory = torch.ones(2, 2), ones.copy(), ones[0].copy(), dj.reorder(ones, "aB4b")
    weights = [tensor, dj.Quantized(ones.astype(np.int8), scale), np.broadcast_to(row, (2, 2)), memory]
    backs = [dj.vjp(dj.matmul, ones, w, wrt=0)[1] for w in weights]
    tensor.data[0, 0] = scale[0, 0] = row[0] = memory.buffer[3] = 0
    for back in backs:
        assert_equal(back(ones)[0], 2 * ones)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_back_refuses_once_a_captured_array_has_changed(is_replaced):
    x, w = drawn([(3, 4), (4, 4)])
    graph = dj.compile(lambda x: x @ w)
    y, back = dj.vjp(graph, x)
    w = w.copy() if is_replaced else w
    w[3, 3] += 1
    with pytest.raises(dj.InvalidArguments, match="has changed"):
        back(y)
    assert_equal(dj.vjp(graph, x)[1](y)[0], dj.vjp(dj.matmul, x, w)[1](y)[0])


@pytest.mark.parametrize(
    "change",
    [lambda w: setattr(w, "data", w * 2), lambda w: w.set_(w * 2), lambda w: w.resize_(1 << 24),
     lambda w: w.share_memory_()],
)  # fmt: skip
def test_a_memory_keeps_a_tensors_values_when_its_storage_changes(change):
    torch = pytest.importorskip("torch")
    memory = dj.Memory(dj.Desc((1 << 20,), "f32"), w := torch.ones(1 << 20))
    graph = dj.compile(lambda: dj.reduce(memory, "sum"))
    assert dj.reduce(memory, "sum") == graph() == 1 << 20
    change(w)
    filler = torch.zeros(1 << 20)
    assert dj.reduce(memory, "sum") == graph() == np.asarray(memory).sum() == len(filler)


def test_a_memory_never_reads_a_freed_storage():
    torch = pytest.importorskip("torch")
    freed, viewed = (dj.Memory(dj.Desc((64,), "f32"), torch.ones(64)) for _ in range(2))
    freed._owner.untyped_storage().resize_(0)
    with pytest.raises(dj.InvalidArguments, match="no memory of its own"):
        dj.reduce(freed, "sum")
    viewed.buffer = w = torch.ones(64)
    view = np.asarray(viewed)
    with pytest.raises(RuntimeError, match="not resizable"):
        w.resize_(1 << 20)
    assert view.sum() == 64
