"""x86 without VNNI: `pmaddubsw` for bytes, wherever a call's activations turn out to fit seven bits.

That instruction saturates at 16 bits, which two products of such activations never reach. PyTorch quantizes to that
range by default on x86. A program holds both kernels, and the largest activation chooses between them on every run.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from dnnjit.backends.cpu.epilogues import Ref
from dnnjit.backends.cpu.schedule import KernelSpec, Schedule
from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.core.dtypes import S8, S16, U8, DType
from dnnjit.core.view import View
from dnnjit.ir.dots import Dot
from dnnjit.ir.families import Nest
from dnnjit.jit.specs import Spec
from dnnjit.jit.values import Value

LARGEST = 127
# Finding the largest activation pays only with this many uses of each element, and this many products in all.
LEAST_USES, LEAST_PRODUCTS = 8, 1 << 20


@dataclass(frozen=True, kw_only=True)
class OneWay(Spec):
    """A kernel that runs only if the activations fit, or only if they do not."""

    kernel: KernelSpec
    largest: Ref
    fits: bool

    @property
    def compute_type(self) -> DType:
        return self.kernel.compute_type

    def emit(self, v: Vectors, task: Value, scratch: Value) -> None:
        with v.k.when((self.largest.integer(v.k) <= LARGEST).ne(self.fits)):
            v.k.ret()
        self.kernel.emit(v, task, scratch)


def plan_both_ways(
    schedule: Schedule, a: View, b: View, products: int, exact: Dot, plan: Callable[[Dot], None]
) -> None:
    """Calls `plan` with the instruction that is `exact` for any values, and with the quicker one where that may pay."""
    quick, a = next((dot for dot in schedule.target.dots if dot.limit), None), a.distinct()
    # The quicker instruction must interleave packed weights.
    weights = b.distinct().size * (2 if b.buffer.constant else 1)
    pays = products >= max(LEAST_PRODUCTS, LEAST_USES * max(a.size, weights))
    if quick is None or exact.a is not S16 or (a.dtype, b.dtype) != (U8, S8) or not pays:
        plan(exact)
        return
    largest = View.dense((), S16)
    schedule.add(Nest.reduce("max", a, largest, S16, tuple(range(a.rank))))
    for dot, fits in ((replace(quick, in_pairs=True), True), (exact, False)):
        first = len(schedule.launches)
        plan(dot)
        own = schedule.launches[first:]
        schedule.launches[first:] = [
            replace(step, spec=OneWay(kernel=step.spec, largest=Ref.of(largest), fits=fits)) for step in own
        ]
