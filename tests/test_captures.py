"""A compiled function follows what it captures: its results are those of the plain function, whatever changes."""

import array
import gc
import random
import threading
import types
import weakref
from collections import ChainMap, UserDict, UserList, deque, namedtuple
from dataclasses import dataclass
from functools import partial, wraps

import numpy as np
import pytest
from support.checks import assert_equal

import dnnjit as dj

X = np.float32([[1, 2], [3, 4]])
X.flags.writeable = False
GLOBAL = None
traces = []


def whole(seed, shape=(2, 2)):
    return np.random.default_rng(seed).integers(1, 9, shape).astype(np.float32)


@pytest.fixture(autouse=True)
def _no_traces():
    traces.clear()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


# Each gives a function that reads a place, and one that assigns to it.


def in_a_cell(w):
    def assign(new):
        nonlocal w
        w = new

    return lambda: w, assign


def in_a_global(w):
    globals()["GLOBAL"] = w
    return lambda: GLOBAL, partial(globals().__setitem__, "GLOBAL")


def in_a_module(w):
    module = types.ModuleType("settings_of_a_model")
    module.w = w
    return lambda: module.w, partial(setattr, module, "w")


def in_an_attribute(w):
    class Layer:
        @property
        def weight(self):
            return self.inner.w

        def read(self):
            return self.weight

    layer = Layer()
    layer.inner = types.SimpleNamespace(w=w, unread=0)
    return layer.read, lambda new: setattr(layer, "inner", types.SimpleNamespace(w=new, unread=id(new)))


def in_a_slot(w):
    class Layer:
        __slots__ = ("unset", "w")

        def __call__(self):
            return self.w

    (layer := Layer()).w = w
    return layer, partial(setattr, layer, "w")


def in_a_class(w):
    class Layer:
        shared = w

    layer = Layer()
    return lambda: layer.shared, partial(setattr, layer, "shared")


def by_a_computed_name(w):
    holder, name = types.SimpleNamespace(w1=w), "w"
    return lambda: getattr(holder, f"{name}1"), partial(setattr, holder, "w1")


def in_a_dict(w):
    state = {"w": w, "step": 0}
    return lambda: state["w"], lambda new: state.update(w=new, step=state["step"] + 1)


def in_nested_containers(w):
    @dataclass(frozen=True)
    class Frozen:
        pair: tuple

    pair = namedtuple("Pair", "w b")
    layers = [deque([Frozen(pair(w, None))])]
    return lambda: layers[-1][0].pair.w, lambda new: layers.__setitem__(0, deque([Frozen(pair(new, None))]))


def in_a_default(w):
    def read(w=w):
        return w

    return read, lambda new: setattr(read, "__defaults__", (new,))


def in_a_keyword_default(w):
    def read(*, w=w):
        return w

    return read, lambda new: read.__kwdefaults__.update(w=new)


def in_a_partial(w):
    read = partial(lambda listed, number: listed[number], listed := [w], number=0)
    return read, partial(listed.__setitem__, 0)


def behind_decorators(w):
    inner, assign = in_a_cell(w)
    return np.errstate(all="ignore")(wraps(inner)(lambda: inner())), assign


PLACES = [in_a_cell, in_a_global, in_a_module, in_an_attribute, in_a_slot, in_a_class, by_a_computed_name, in_a_dict]
PLACES += [in_nested_containers, in_a_default, in_a_keyword_default, in_a_partial, behind_decorators]


@pytest.mark.parametrize("place", PLACES)
def test_a_replaced_array_is_seen_and_only_that_needs_a_new_trace(place):
    read, assign = place(whole(0))
    graph = dj.compile(lambda x: (traces.append(1), x @ read().T + read() * 2)[1])
    for seed in range(3):
        assign(w := whole(seed))
        assert_equal(graph(X), X @ w.T + w * 2)
        assert read() is w
        w += 1
        assert_equal(graph(X), X @ w.T + w * 2)
    assert len(traces) == 3
    for w in (whole(3, (1, 2)), whole(4).astype(np.float64), whole(5).T):
        assign(w)
        assert_equal(graph(X), X @ w.T + w * 2)


@pytest.mark.parametrize("place", PLACES)
def test_a_changed_number_is_seen(place):
    read, assign = place(2.0)
    graph = dj.compile(lambda x: dj.binary(x, read(), "div"))
    for number in (2.0, 4, np.float32(8), 0.0, -0.0, 2.0):
        assign(number)
        with np.errstate(divide="ignore"):
            assert_equal(graph(X), X / np.float32(number))


@pytest.mark.parametrize("place", PLACES)
def test_a_write_in_place_happens_on_every_call(place):
    read, _ = place(count := np.zeros((2, 2), np.float32))

    @dj.compile
    def step(x):
        before, counter = x * (read() + 1), read()
        counter += 1
        return before + counter * 10

    for i in range(1, 4):
        assert_equal(step(X), X * i + 10 * i)
    assert read() is count and (count == 3).all()


@pytest.mark.parametrize(
    "wrap",
    [dj.pack, dj.Sparse.packed, lambda w: dj.Quantized(w.astype(np.int8), np.ones((1, 2), np.float32)),
     lambda w: dj.pack(dj.Quantized(w.astype(np.int8), 1.0)), lambda w: dj.reorder(w, "aB4b"), memoryview],
)  # fmt: skip
def test_a_replaced_wrapper_is_seen(wrap):
    w = None
    graph = dj.compile(lambda x: dj.matmul(x, w))
    for seed in range(3):
        w = wrap(whole(seed))
        assert_equal(graph(X), X @ whole(seed))


@pytest.mark.parametrize("kind", [UserDict, ChainMap, weakref.WeakValueDictionary, types.MappingProxyType])
def test_the_items_of_the_standard_mappings_are_seen(kind):
    ones, threes = np.ones(2, np.float32), np.full(2, 3, np.float32)
    state = kind(items := {"w": ones})
    graph = dj.compile(lambda x: x * (state["w"] + 1))
    assert_equal(graph(threes), 2 * threes)
    ones[0] = 2
    assert_equal(graph(threes), np.float32([9, 6]))
    (items if kind is types.MappingProxyType else state)["w"] = threes
    assert_equal(graph(threes), 4 * threes)


@pytest.mark.parametrize("kind", [UserList, bytearray, partial(array.array, "f")])
def test_the_items_of_the_standard_sequences_are_seen(kind):
    state, x = kind([1]), np.ones(2, np.float32)
    graph = dj.compile(lambda x: x * state[0])
    assert_equal(graph(x), x)
    state[0] = 3
    assert_equal(graph(x), 3 * x)


def test_replaced_functions_primitives_and_flags_are_seen():
    model = types.SimpleNamespace(training=False, layer=None, extra=[])

    @dj.compile
    def run(x):
        traces.append(1)
        return sum(model.extra, model.layer(x) * (2 if model.training else 1)) + getattr(model, "bias", 0)

    for w in map(whole, range(2)):
        for model.layer in (dj.plan(dj.matmul, dj.Desc((2, 2), "f32"), w), dj.compile(lambda x, w=w: x @ w)):
            assert_equal(run(X), X @ w)
    for model.training in (True, False, True, False):
        assert_equal(run(X), X @ w * (1 + model.training))
    model.extra.append(w)
    assert_equal(run(X), X @ w + w)
    model.bias = 5
    assert_equal(run(X), X @ w + w + 5)


IN_THE_GRAPH = [
    lambda w: w * 2, lambda w: w.T.copy(), lambda w: -w[::-1] / 4 + w, lambda w: w.astype(np.float64).astype("f"),
    lambda w: np.moveaxis(w, 0, 1).reshape(4)[1:3], lambda w: np.split(w, 2)[1], lambda w: next(iter(w)),
]  # fmt: skip
BY_NUMPY = [
    np.array, np.linalg.pinv, np.exp, np.sort, np.tril, dj.pack, lambda w: np.ascontiguousarray(w.T), lambda w: w @ w,
    lambda w: w / w.max(), lambda w: float(w[0, 0]), lambda w: w[[1, 0]], lambda w: 1.0 if w[0, 0] > 4 else 2.0,
    lambda w: np.concatenate([w[:1], w[1:] * 2]), lambda w: np.float32((w * 2).tolist()),
    lambda w: w.view("i").view("f"),
    lambda w: np.frombuffer(memoryview(w), "f")[:2] + 1, lambda w: np.where(w > 3, w, 0),
    lambda w: w * np.float32([1, 2]),
    lambda w: (copy := w.copy(), copy.sort(), copy)[-1], lambda w: (copy := w + 1, copy.__setitem__(0, 0), copy)[-1],
]  # fmt: skip


@pytest.mark.parametrize("derive", IN_THE_GRAPH + BY_NUMPY)
def test_numpys_arithmetic_follows_the_array(derive):
    w = whole(0)
    graph = dj.compile(lambda x: (traces.append(1), dj.binary(x @ w, derive(w), "mul"))[1])
    for seed in range(3):
        w[...] = whole(seed)
        assert_equal(graph(X), dj.binary(X @ w, derive(w), "mul"))
    count = len(traces)
    graph(X)
    assert len(traces) == count and (derive in BY_NUMPY or count == 1)


def test_one_changed_element_of_a_large_array_is_seen():
    w = np.zeros((300, 301), np.float32)
    graph = dj.compile(lambda x: x + np.cumsum(w)[-1])
    for value in range(3):
        w[299, 150] = value
        assert_equal(graph(X), X + value)


STATEMENTS = [
    "s.a += x", "s.a -= 0.5 * s.b", "s.b *= 2", "s.b[0] += 1", "s.a[...] = s.b.T + y", "s.b.fill(3)", "y = y + s.a * 2",
    "s.a, s.b = s.b, s.a", "np.copyto(s.b, s.a)", "np.add(s.a, 1, out=s.b)", "y = y + s.b.T.copy()",
    "s.n += 1; y = y + s.n", "y = y + s.list[0].max()",
    "t = np.zeros((2, 2), 'f'); t += x; y = y + t * 2", "dj.binary(s.b, x, 'sub', out=s.b)",
    "y = y + s.n", "t = s.a * 2; t += x; y = y - t",
]  # fmt: skip


@pytest.mark.parametrize("seed", range(40))
def test_random_functions_with_state_match_the_plain_ones(seed):
    draw = random.Random(seed)
    source = (
        "def step(x):\n    y = x + 0\n"
        + "".join(f"    {line}\n" for line in draw.sample(STATEMENTS, 4))
        + "    return y"
    )
    sides = []
    for _ in range(2):
        state = types.SimpleNamespace(a=whole(1), b=whole(2), n=0, list=[whole(3), whole(4)])
        exec(source, namespace := {"s": state, "np": np, "dj": dj})
        sides.append((namespace["step"], state))
    (plain, want), (graph, got) = sides[0], (dj.compile(sides[1][0]), sides[1][1])
    for call in range(5):
        np.testing.assert_array_equal(graph(X), plain(X), source)
        np.testing.assert_equal(vars(got), vars(want), source)
        assert {type(value) for value in (got.a, got.b, *got.list)} == {np.ndarray}
        change = draw.choice(["s.a = whole(call)", "s.b += 1", "s.n += 1", "s.list[0] = whole(call)", "s.b = s.a", ""])
        for state in (got, want):
            exec(change, {"s": state, "whole": whole, "call": call})


@pytest.mark.parametrize("place", [in_a_cell, in_a_global, in_a_slot, in_a_dict, in_a_default, in_a_partial])
def test_a_traced_value_is_not_left_in_a_captured_place(place):
    read, assign = place(w := whole(0))
    with pytest.raises(dj.InvalidArguments, match="in place"):
        dj.compile(lambda x: assign(read() - x))(X)
    assert read() is w


def test_an_update_in_place_and_tallies_are_traced_once():
    w, calls, counts = whole(0), 0, {"calls": 0}

    @dj.compile
    def step(x, log=traces):
        nonlocal calls
        calls += 1
        counts["calls"] += 1
        log.append(1)
        w[...] = 2 * w - x
        return x @ w

    step.steps(X)
    assert_equal(w, want := whole(0))
    for _ in range(3):
        assert_equal(step(X), X @ (want := 2 * want - X))
    assert calls == counts["calls"] == len(traces) == 1


@pytest.mark.parametrize(
    "write", [lambda w: w.sort(), lambda w: np.asarray(w).fill(0), lambda w: np.add.at(w, 0, 1),
              lambda w: float(w.__iadd__(1)[0, 0]),
              lambda w: np.clip(w, 2, 3, out=w), lambda w: np.linalg.inv(w.__iadd__(1)),
              lambda w: setattr(w, "shape", (4,))],
)  # fmt: skip
def test_what_cannot_happen_on_every_call_is_refused_with_nothing_written(write):
    w = own = np.float32([[4, 1], [3, 2]])
    with pytest.raises(dj.Error):
        dj.compile(lambda x: (write(w), x * w)[1])(X)
    assert w is own and w.tolist() == [[4, 1], [3, 2]]


@pytest.mark.parametrize("kind", ["array", "view", "memory", "tensor"])
def test_an_array_that_the_function_makes_starts_anew(kind, request):
    ones = request.getfixturevalue("torch").ones if kind == "tensor" else partial(np.ones, dtype=np.float32)

    @dj.compile
    def run(x):
        traces.append(1)
        total = ones((3, 2))[1:] if kind == "view" else ones((2, 2))
        total = dj.Memory(dj.Desc((2, 2), "f32"), total) if kind == "memory" else total
        return dj.binary(total, x, "add", out=total), ones((1,))

    results = [run(X * i) for i in range(3)]
    results[0][1][0] = 7
    for i, (total, one) in enumerate([*results[1:], run(X * 3)], 1):
        assert_equal(np.asarray(total), 1 + X * i)
        assert one[0] == 1
    assert len(traces) == 1


def test_an_array_that_no_name_leads_to_keeps_what_is_written():
    total = np.zeros((3, 2), np.float32)
    hidden = weakref.ref(total)
    graph = dj.compile(lambda x: dj.binary(hidden()[1:], x, "add", out=hidden()[1:]))
    for i in range(1, 4):
        assert_equal(graph(X), X * i)
    assert_equal(total[1:], X * 3)


def test_an_array_that_numpy_changes_after_its_use_is_refused():
    def run(x):
        row = np.zeros(2, np.float32)
        y = x + row
        row += 1
        return y + row

    with pytest.raises(dj.Unimplemented, match="after giving it"):
        dj.compile(run)(X)


def test_neither_old_weights_nor_the_model_are_kept():
    class Model:
        def __init__(self):
            self.w, self.graph = whole(0), dj.compile(self.forward)

        def forward(self, x):
            return x @ self.w

    model = Model()
    model.graph(X)
    old, model.w, own = weakref.ref(model.w), whole(1), weakref.ref(model)
    model.graph(X)
    gc.collect()
    assert old() is None
    del model
    gc.collect()
    assert own() is None


def test_other_threads_use_the_arrays_while_one_traces():
    model, inside, done = types.SimpleNamespace(w=whole(0)), threading.Event(), threading.Event()

    @dj.compile
    def run(x):
        if len(x) == 1:
            inside.set(), done.wait(60)
        return x @ model.w

    results = [run(X)]
    threads = [threading.Thread(target=lambda x=x: results.append(run(x))) for x in (X[:1], X)]
    threads[0].start(), inside.wait(60), threads[1].start()
    assert_equal(dj.matmul(X, model.w) + model.w.T * 2, X @ whole(0) + whole(0).T * 2)
    done.set()
    [thread.join() for thread in threads]
    assert sorted(result.tolist() for result in results) == [(x @ whole(0)).tolist() for x in (X[:1], X, X)]
    assert type(model.w) is np.ndarray


@pytest.mark.parametrize(
    ("derive", "is_view"),
    [(lambda w: w, True), (lambda w: w.data.T, True), (lambda w: w.detach().chunk(2)[1], True),
     (lambda w: w * 2, False),
     (lambda w: w.T.contiguous(), False), (lambda w: w.sum().item(), False), (lambda w: dj.pack(w), False)],
)  # fmt: skip
def test_a_modules_tensors_are_followed(torch, derive, is_view):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    graph = dj.compile(lambda x: (traces.append(1), dj.binary(x, derive(model[0].weight), "mul"))[1])
    changes = [
        lambda w: model[0].weight.data.copy_(w),
        lambda w: setattr(model[0].weight, "data", w),
        lambda w: setattr(model[0], "weight", torch.nn.Parameter(w)),
        lambda w: setattr(model[0], "weight", torch.nn.Parameter(w.repeat(2, 1)[::2])),
    ]
    with torch.no_grad():
        for seed, change in enumerate(changes):
            change(torch.tensor(whole(seed)))
            assert_equal(graph(X), dj.binary(X, derive(model[0].weight), "mul"))
            count = len(traces)
            model[0].weight += 1
            assert_equal(graph(X), dj.binary(X, derive(model[0].weight), "mul"))
            assert len(traces) == count + (not is_view)


@pytest.mark.parametrize(
    "write", [lambda w: w.__iadd__(1), lambda w: w[0].exp_(), lambda w: w.__setitem__(0, 1), lambda w: w.data.mul_(2),
              lambda w: dj.binary(w, 1, "add", out=w) * 2, lambda w: w.numpy().fill(3)],
)  # fmt: skip
def test_a_tensor_is_written_on_every_call_or_not_at_all(torch, write):
    count = torch.ones(2, 2)
    with pytest.raises(dj.Unimplemented, match="only once"):
        dj.compile(lambda x: (write(count), x * count)[1])(X)
    step = dj.compile(lambda x: x * dj.traced(count).__iadd__(1))
    for i in range(2, 5):
        assert_equal(step(X), X * i)


def test_an_array_that_goes_through_torch_is_followed(torch):
    w = whole(0)
    graph = dj.compile(lambda x: x * (torch.from_numpy(w) + 1))
    for seed in range(2):
        w[...] = whole(seed)
        assert_equal(graph(X), X * (w + 1))


def test_a_global_with_an_attributes_name_is_not_followed(monkeypatch):
    model = types.SimpleNamespace(GLOBAL=whole(0))
    graph = dj.compile(lambda x: (traces.append(1), x @ model.GLOBAL)[1])
    for step in range(3):
        monkeypatch.setitem(globals(), "GLOBAL", step)
        assert_equal(graph(X), X @ model.GLOBAL)
    assert len(traces) == 1


def test_an_optimizer_with_captured_state_is_traced_once():
    def trainer():
        layers, moments, count = [(whole(0) / 8, whole(1)[0])], {}, np.zeros((), np.float32)
        moments |= {i: np.zeros_like(w) for i, w in enumerate(layers[0])}

        def step(x):
            nonlocal count
            traces.append(1)
            y, back = dj.vjp(dj.matmul, x, *layers[0], post_ops=["tanh"], wrt=(1, 2))
            count += 1
            for i, (w, gradient) in enumerate(zip(layers[0], back(y))):
                moments[i] *= 0.9
                moments[i] += 0.1 * gradient
                w -= moments[i] / (1 - 0.9**count)
            return y

        return step

    plain = trainer()
    want, graph = [plain(X) for _ in range(4)], dj.compile(trainer())
    np.testing.assert_allclose([graph(X) for _ in range(4)], want, rtol=1e-5)
    assert len(traces) == 4 + 1
