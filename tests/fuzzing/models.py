"""Fuzzers of ONNX models, their feeds, and the commands that read them."""

import pickle
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import test_onnx_nodes
import test_onnx_operators
from onnx import AttributeProto, ModelProto, helper, numpy_helper
from support.onnx_models import model, node

from dnnjit.frontends.onnx.rules import RULES
from dnnjit.onnx import Session
from fuzzing.mutations import HUGE, INTEGERS, REALS, TYPES, WORDS, brief, mutated, mutated_text, resized
from fuzzing.texts import command

S64 = [n for n in INTEGERS if -(2**63) <= n < 2**63]
X = np.ones((1, 2, 3, 4), np.float32)
# Those whose inputs say how large the result is.
GROWING = {
    "ConstantOfShape": [[2, 3]],
    "Expand": [X, [5, 1, 1, 1]],
    "Range": [1, 9, 2],
    "Tile": [X, [1, 2, 1, 3]],
    "Pad": [X, [0, 0, 1, 2] * 2],
    "Resize": [X, np.float32([]), np.float32([1, 1, 2, 1.5])],
    "Reshape": [X, [6, -1]],
}


@cache
def _own_seeds():
    seeds = []

    def keep(nodes, feed, constants=None, **options):
        seeds.append((model(nodes, feed, constants, **options).SerializeToString(), feed))

    with patch.object(test_onnx_operators, "check", keep):
        for case in test_onnx_operators.CASES.values():
            case()
        for operator, inputs in GROWING.items():
            test_onnx_operators.one(operator, inputs, fed=len(inputs))()
    return seeds


@cache
def _standard_seeds():
    """By operator. Collecting them is slow, so a child leaves them for the next."""
    if not (kept := Path("seeds.pickle")).exists():
        seeds = {}
        for operator in test_onnx_nodes.OPERATORS:
            for case in test_onnx_nodes.cases_of(operator):
                inputs = case.data_sets[0][0]
                if not any(x is None or isinstance(x, list) for x in inputs):
                    feed = {port.name: test_onnx_nodes.as_array(x) for port, x in zip(case.model.graph.input, inputs)}
                    seeds.setdefault(operator, []).append((case.model.SerializeToString(), feed))
        kept.write_bytes(pickle.dumps(list(seeds.values())))
    return pickle.loads(kept.read_bytes())


def _attribute(draw, name, old):
    """Mostly of the old one's kind."""
    lists = [draw.choice((*S64, *[0, 1, 2] * 9)) for _ in range(draw.choice((1, 2, 2, 3, 4, 40)))]
    value = draw.choice((draw.choice(S64), draw.choice(REALS), draw.choice(WORDS).encode(errors="replace"), lists))
    if old is not None and draw.random() < 0.8:
        if old.type == AttributeProto.INTS and old.ints:
            value = list(old.ints)
            value[draw.randrange(len(value))] = draw.choice(S64)
        value = {AttributeProto.INT: draw.choice(S64), AttributeProto.FLOAT: draw.choice(REALS)}.get(old.type, value)
    return helper.make_attribute(name, value)


def _array(draw, x):
    x = np.array(x)
    if x.size and x.dtype.kind in "if" and draw.random() < 0.6:
        value = draw.choice(S64 if x.dtype.kind == "i" else (*REALS, *HUGE))
        with np.errstate(all="ignore"):
            x.flat[draw.choice((draw.randrange(x.size), slice(None)))] = np.array(value).astype(x.dtype)
        return x
    shapes = (x.shape[1:], x.shape[:-1], (1, *x.shape), (*x.shape[:-1], draw.choice((0, 1, 5))), x.shape[::-1], ())
    return np.ones(x.shape, draw.choice(TYPES)) if draw.random() < 0.3 else np.ones(draw.choice(shapes), x.dtype)


def _spoil(draw, proto, feed):
    """Gives what it changed."""
    graph, first = proto.graph, draw.choice(proto.graph.node)
    match draw.randrange(10):
        case 0 | 1 | 2:
            rule = RULES[f"{first.domain}.{first.op_type}".removeprefix(".")]
            old = {each.name: each for each in first.attribute}
            name = draw.choice([*old, *old, *list(rule.signature.parameters)[2:], "axis"])
            new = _attribute(draw, name, old.get(name))
            old[name].CopyFrom(new) if name in old else first.attribute.append(new)
            return f"{name}={brief(helper.get_attribute_value(new))}"
        case 3 | 4 | 5 | 6:
            stored = {each.name: each for each in graph.initializer}
            name = draw.choice([*stored, *feed])
            x = _array(draw, feed[name] if name in feed else numpy_helper.to_array(stored[name]))
            feed.update({name: x}) if name in feed else stored[name].CopyFrom(numpy_helper.from_array(x, name))
            return f"{name}={brief(x)} {brief(x.ravel()[:8].tolist())}"
        case 7 | 8:
            feed.update(resized(draw, feed))
            return brief(feed)
    names = draw.choice((first.input, first.output))
    place = draw.randint(0, len(names))
    names[place : place + 1] = draw.choice(([], [""], ["other"], list(feed)[:1]))
    proto.opset_import[0].version = draw.choice((*[proto.opset_import[0].version] * 9, *range(26), 2**62))
    return f"{list(first.input)} to {list(first.output)} at opset {proto.opset_import[0].version}"


def _damaged(draw, data):
    data = bytearray(data)
    for _ in range(draw.choice((1, 1, 3))):
        data[draw.randrange(min(len(data), draw.choice((200, len(data)))))] = draw.randrange(256)
    return bytes(data[: draw.choice((None, None, None, draw.randrange(len(data))))])


def _example(draw, data, feed):
    proto, feed, names, options = ModelProto.FromString(data), dict(feed), None, {}
    operator = proto.graph.node[0].op_type
    if (chance := draw.random()) < 0.1:
        data, change = _damaged(draw, data), "damaged bytes"
    elif chance < 0.2 or not feed:
        feed = mutated(draw, feed) if draw.random() < 0.7 else feed
        names = mutated(draw, [proto.graph.output[0].name]) if draw.random() < 0.3 else None
        options = {"weights": mutated(draw, "s8") if draw.random() < 0.2 else None}
        data = mutated(draw, data) if draw.random() < 0.1 else data
        change = brief([feed, names, options, data])
    else:
        change = _spoil(draw, proto, feed)
        for port in proto.graph.input:
            port.type.tensor_type.ClearField("shape")
            port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(feed[port.name].dtype)
        data = proto.SerializeToString()
    return f"{operator}({change})", lambda: Session(data, **options).run(names, feed)


def onnx(draw):
    return _example(draw, *draw.choice(_own_seeds()))


def onnx_nodes(draw):
    return _example(draw, *draw.choice(draw.choice(_standard_seeds())))


def commands(draw):
    """The folder to write to and the number of runs are never changed."""
    matrix = np.ones((4, 3), np.float32)
    data = model([node("MatMul", "x,w")], {"x": matrix.T}, {"w": matrix}).SerializeToString()
    np.save("x.npy", matrix.T)
    files = {"m.onnx": data, "x.npy": Path("x.npy").read_bytes(), "m.py": b"import dnnjit\nf = dnnjit.softmax\n"}
    lines = (
        "run m.onnx --input=x=x.npy --weights=s8 --seed=1 --threads=1 --profile",
        "run m.onnx --dim=x0=2 --dim=x1=4",
        "export m.onnx --dim=x1=4 --name=f --target=neon",
        "export m.py:f 2x3:f32:ba --system=macos --threads=2",
    )
    name, *words = draw.choice(lines).split()
    if draw.random() < 0.3:
        file = draw.choice(("m.onnx", "x.npy"))
        files[file] = _damaged(draw, files[file])
    else:
        place = draw.randrange(len(words))
        words[place] = mutated_text(draw, words[place], (*WORDS, "x.npy", "m.py"))

    def call():
        for file, content in files.items():
            Path(file).write_bytes(content)
        command(name, *words, "--output=results", *["--repeats=1"] * (name == "run"))

    return f"{name} {[word[:60] for word in words]!a}", call
