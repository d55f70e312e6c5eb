"""The fuzzer of the Graph API's JSON form."""

import json
from functools import cache

from test_graph_ops import CASES, single

import dnnjit as dj
from dnnjit.frontends.graph_api.network import KINDS
from fuzzing.mutations import INTEGERS, REALS, WORDS, brief, mutated, mutated_text, repeated, resized


@cache
def _record(number):
    return dj.Graph([single(*CASES[number])]).to_json()


def _spoil(draw, op):
    """Gives what it changed."""
    tensor = draw.choice(op["inputs"] + op["outputs"])
    match draw.randrange(6):
        case 0 | 1 if known := KINDS[op["kind"]].attributes:
            name = draw.choice(list(known))
            usual = {"s64": 1, "f32": 1.0, "bool": True, "string": "", "s64[]": [1, 1], "f32[]": [1.0]}[
                known[name].type
            ]
            value = op["attrs"].get(name, {"value": usual})["value"]
            value = draw.choice(known[name].choices) if known[name].choices else mutated(draw, value)
            op["attrs"][name] = {"value": value}
            return f"{name}={brief(value)}"
        case 2:
            name = draw.choice(("shape", "shape", "shape", "dtype", "dtype", *tensor))
            tensor["stride"] = [-(2**63)] if name == "shape" else tensor["stride"]
            tensor[name] = mutated(draw, tensor[name])
            return f"tensor {brief(tensor['id'])} {name}={brief(tensor[name])}"
        case 3:
            shapes, values = resized(draw, [[each["shape"] for each in op["inputs"]], op["attrs"]])
            op["attrs"] = values
            for each, shape in zip(op["inputs"], shapes):
                each |= {"shape": shape, "stride": [-(2**63)]}
            return brief([shapes, values])
        case 4:
            op["kind"] = draw.choice(dj.Op.KINDS)
            op["attrs"] = {name: each for name, each in op["attrs"].items() if name in KINDS[op["kind"]].attributes}
            return f"as {op['kind']}"
    name = draw.choice(list(op))
    op[name] = mutated(draw, op[name])
    return f"{name}={brief(op[name])}"


def _use(source):
    graph = dj.Graph.from_json(source)
    graph.to_json()
    for partition in graph.partitions("debug"):
        partition.compile()(*(repeated(each.desc.shape, each.desc.dtype) for each in partition.inputs))


def graphs(draw):
    text = _record(number := draw.randrange(len(CASES)))
    if draw.random() < 0.1:
        source = mutated_text(draw, text, (*map(json.dumps, (*INTEGERS, *REALS, *WORDS)), "[" * 5000, "null"))
        return f"{CASES[number][0]} as text", lambda: _use(source.encode(errors="replace"))
    record = json.loads(text)
    change = _spoil(draw, record["graph"][0])
    return f"{CASES[number][0]}({change})", lambda: _use(record)
