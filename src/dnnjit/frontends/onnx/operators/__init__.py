"""The rules, by kind. Importing a module puts its rules in the table."""

from collections.abc import Sequence

from dnnjit.core.errors import InvalidArguments, Unimplemented, shown
from dnnjit.frontends.onnx.model import Node
from dnnjit.frontends.onnx.operators import (  # noqa: F401
    attention,
    elementwise,
    images,
    movement,
    norms,
    products,
    quantized,
    recurrent,
    reductions,
    resizing,
)
from dnnjit.frontends.onnx.rules import INTERNAL, RULES


def check_supported(nodes: Sequence[Node]) -> None:
    """Names at once every operator, attribute, value of one and further input that has no rule."""
    lacking = set()
    for node in nodes:
        if node.operator not in RULES or node.operator.startswith(INTERNAL):
            lacking.add(node.operator)
            continue
        parameters = RULES[node.operator].signature.parameters
        kinds = [parameter.kind.name for parameter in parameters.values()]
        if "VAR_KEYWORD" not in kinds:
            lacking.update(f"{node.operator} with {name}" for name in node.attributes if name not in parameters)
        for name in node.attributes.keys() & parameters.keys():
            for choices in getattr(parameters[name].annotation, "__metadata__", ()):
                if not choices.allows(given := node.attributes[name]):
                    lacking.add(f"{node.operator} where {name} is {shown(given)} ({choices})")
        if "VAR_POSITIONAL" not in kinds and len(node.inputs) >= kinds.count("POSITIONAL_OR_KEYWORD"):
            lacking.add(f"{node.operator} with {len(node.inputs)} inputs")
    if lacking:
        raise Unimplemented(f"the model needs what dnnjit lacks: {', '.join(sorted(lacking))}")
    for node in nodes:
        try:
            RULES[node.operator].signature.bind(None, *node.inputs, **node.attributes)
        except TypeError as error:
            raise InvalidArguments(f"{node}: {error}") from None
