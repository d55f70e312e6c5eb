"""What the rules of every front end take and give."""

from collections.abc import Sequence
from typing import TypeAlias

from dnnjit.frontends.tracing.values import Tracer

Value: TypeAlias = Tracer | float  # a tensor or a scalar
Maybe: TypeAlias = Tracer | None  # an optional tensor
Results: TypeAlias = Sequence[Maybe]  # None stands for a result that nothing reads
Ints: TypeAlias = Sequence[int]
