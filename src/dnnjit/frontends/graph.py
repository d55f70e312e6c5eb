"""Whole functions of operations, fused and run as one native call."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dnnjit.core.errors import InvalidArguments, Unimplemented, named_errors, one_of, shown
from dnnjit.core.pickles import Reduced, as_call
from dnnjit.core.settings import FPMATH_MODES
from dnnjit.frontends.tracing.compiled import Compiled
from dnnjit.jit.llvm import imported
from dnnjit.ops.operands import Array
from dnnjit.ops.options import describe

if TYPE_CHECKING:
    from dnnjit.frontends.graph_api.constants import ConstantCacheInfo
    from dnnjit.frontends.graph_api.network import Network, Op
    from dnnjit.frontends.graph_api.partitions import Partition
    from dnnjit.frontends.graph_api.tensors import LogicalTensor


def _graph_api() -> ModuleType:
    """On first need: `compile` has no use for oneDNN's operations, or for the backward passes that they import."""
    return imported("dnnjit.frontends.graph_api")


class Graph(Compiled):
    """Operations that run as one native call. Many threads may call it.

    It is made of a function by `compile`, or of oneDNN's operations by `add_op` or `from_json`. Such a graph is called
    with the arrays of its `inputs`, in order or as a dict by id, and gives its one output or a tuple of them.

    >>> import numpy as np, dnnjit as dj
    >>> x, w, y, z = (dj.LogicalTensor(i, "f32") for i in range(4))
    >>> graph = dj.Graph([dj.Op("MatMul", [x, w], [y]), dj.Op("ReLU", [y], [z])])
    >>> graph.partitions()
    [Partition(MatMul 0, ReLU 1)]
    >>> graph(np.float32([[1, 2]]), np.float32([[1, 1], [1, -1]]))
    array([[3., 0.]], dtype=float32)
    """

    def __init__(
        self, source: Callable[..., object] | Iterable[Op] = (), fuse: bool = True, *, fpmath: str | None = None
    ) -> None:
        super().__init__(source if callable(source) else self._unfinished, fuse)
        self.fpmath = None if fpmath is None else one_of("Graph: fpmath", fpmath, FPMATH_MODES)
        self._ops: dict[int, Op] | None = None if callable(source) else {}
        self._network: Network | None = None
        self._passes: list[Graph] = []  # forward and backward, once `vjp` has taken this graph
        if not callable(source):
            if not isinstance(source, Iterable):
                raise InvalidArguments(f"Graph: source is {shown(source)}; use a function, or a list of Op")
            self.name = "graph"
            for op in source:
                self.add_op(op)

    @staticmethod
    def _unfinished() -> None:
        """Stands where the function will, until `finalize`."""

    def __reduce__(self) -> Reduced:
        if self._ops is None:
            return super().__reduce__()
        return as_call("Graph", self.ops, self.fuse, fpmath=self.fpmath)

    def _made_of_ops(self) -> dict[int, Op]:
        if self._ops is None:
            raise Unimplemented("this Graph is a traced function, which has no oneDNN ops; `steps` lists its kernels")
        return self._ops

    @property
    def ops(self) -> list[Op]:
        return list(self._made_of_ops().values())

    def add_op(self, op: Op) -> Op:
        """In any order. Gives the op, with an id if it had none."""
        ops = self._made_of_ops()
        if not isinstance(op, _graph_api().network.Op):
            raise InvalidArguments(f"add_op: op is {shown(op)}; use an Op")
        if self._network is not None:
            raise InvalidArguments("add_op: the graph is finalized; make another, as in Graph([*graph.ops, op])")
        if op.id is None:
            op = copy(op)
            op.id = next(id for id in range(len(ops), 2 * len(ops) + 1) if id not in ops)
        if op.id in ops:
            raise InvalidArguments(f"add_op: {op.label} has the id of {ops[op.id].label}; give each op its own")
        ops[op.id] = op
        return op

    def finalize(self) -> Graph:
        """Check the graph and close it to further ops. Its first use does so too."""
        self._finalized()
        return self

    def _finalized(self) -> Network:
        if self._network is None:
            with named_errors("finalize"):
                network = _graph_api().network.Network(self.ops, self.fpmath)
            self.function, self._network = partial(_graph_api().partitions.run_whole, network), network
        return self._network

    @property
    def inputs(self) -> tuple[LogicalTensor, ...]:
        """The tensors that no op makes, in the order of their first use."""
        return self._finalized().inputs

    @property
    def outputs(self) -> tuple[LogicalTensor, ...]:
        """The tensors that no op reads, or that an End marks."""
        return self._finalized().outputs

    def __call__(self, *arguments: Array, scratchpad: Array = None, **keywords: object) -> Array:
        if self._ops is not None:
            self._finalized()
        return super().__call__(*arguments, scratchpad=scratchpad, **keywords)

    def _traced(self, arguments: Array, keywords: dict[str, object]) -> Any:
        if self._ops is not None and keywords:
            raise InvalidArguments(f"graph: {min(keywords)}= is no input; give arrays in order, or a dict by id")
        return super()._traced(arguments if self._ops is None else self._finalized().bound(arguments), keywords)

    def partitions(self, policy: str = "fusion") -> list[Partition]:
        """In an order in which they can run: as few as Wildcards allow, or under "debug" one for each op.

        A traced function is one partition, whose inputs are its positional arrays.
        """
        with named_errors("partitions"):
            if self._ops is None:
                return [_graph_api().functions.whole(self, policy)]
            return _graph_api().partitions.split(self._finalized(), policy)

    @staticmethod
    def from_json(source: str | bytes | os.PathLike[str] | dict[str, Any]) -> Graph:
        """A finalized graph from oneDNN's JSON form: a path, the text, or its dict. Declared shapes are checked."""
        with named_errors("from_json"):
            ops, fpmath = _graph_api().serial.read(source)
            graph = Graph(ops, fpmath=fpmath)
            for partition in graph.partitions():
                if partition.is_supported and all(tensor.is_known for tensor in partition.inputs):
                    with suppress(Unimplemented):  # that is for `compile` to say
                        partition.infer()
        return graph

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The text that `from_json`, benchdnn and Netron read. It is also written to `path`."""
        text: str = _graph_api().serial.written(self.ops, self._finalized())
        if path is not None:
            if not isinstance(path, str | os.PathLike):
                raise InvalidArguments(f"to_json: path is {shown(path)}; use a file's path")
            Path(path).write_text(text, encoding="utf-8")
        return text

    @staticmethod
    def constant_cache(capacity: float | None = None) -> ConstantCacheInfo:
        """What compiled partitions hold of constant tensors. A `capacity`, in megabytes, empties and bounds it."""
        with named_errors("constant_cache"):
            return _graph_api().constants.configure(capacity)


def compile(fn: Callable[..., object], *, fuse: bool = True) -> Graph:
    """`fn` as a `Graph`. It is traced for each new shape, layout and type of its arguments, and then only run.

    `fn` may use dnnjit's operations, Python's operators, and NumPy's views. Arrays that it captures are read afresh on
    each call, and `Packed` ones are constants. `fuse=False` keeps each operation's own kernels.

    >>> import numpy as np, dnnjit as dj
    >>> w = dj.pack(np.float32([[1, -1], [1, 1]]))
    >>> block = dj.compile(lambda x: dj.eltwise(x @ w, "relu") + x)
    >>> block(np.float32([[3, 1]]))
    array([[7., 1.]], dtype=float32)
    """
    if not callable(fn):
        raise InvalidArguments(f"compile: fn is {describe(fn)}; use a function of arrays")
    return Graph(fn, fuse)
