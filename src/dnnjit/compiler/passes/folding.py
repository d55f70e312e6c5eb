"""Steps that read only constants run once, while planning. What they give is a `Packed` like any other."""

from collections.abc import Hashable, Mapping
from itertools import count
from weakref import WeakValueDictionary, ref

import numpy as np

from dnnjit.compiler.constants import Packed, Use
from dnnjit.compiler.context import Context
from dnnjit.compiler.passes.flow import Flow, Step, has_epilogue, in_buffer, map_views
from dnnjit.core.memory import check_size
from dnnjit.core.view import Buffer
from dnnjit.ir.families import Contraction, inputs_of
from dnnjit.ir.windows import Convolution

SMALL = 1 << 16  # elements: a larger result is not kept where it has more than all that it is made from
MOST_RECIPES = 1 << 16


class Folded:
    """A graph's folded constants, by how they were made, so that its programs for other sizes share them."""

    def __init__(self, widens: bool = True) -> None:
        """Unless it `widens`, large narrow weights stay narrow for all but a convolution, which must transform them."""
        self._widens = widens
        self._recipes: dict[Hashable, int] = {}
        self._numbers = count()
        self._values: WeakValueDictionary[int, Packed] = WeakValueDictionary()

    def fold(self, flow: Flow, embedded: Mapping[Buffer, np.ndarray], context: Context) -> list[Use]:
        """The caller holds `llvm.LOCK`."""
        made = self._constants(flow, embedded, context)
        folded = {number for buffer in made for number in flow.writers(buffer)}
        uses = {
            buffer: Use(self._value(flow, buffer, recipe, embedded, context))
            for buffer, recipe in made.items()
            if flow.readers(buffer) - folded
        }
        for number in folded:
            flow.put(number, None)
        names = {buffer: use.view.buffer for buffer, use in uses.items()}
        for number in {number for buffer in names for number in flow.readers(buffer)}:
            flow.put(number, flow[number].renamed(names))
        return list(uses.values())

    def _constants(self, flow: Flow, embedded: Mapping[Buffer, np.ndarray], context: Context) -> dict[Buffer, int]:
        """Each temporary that depends only on constants, with the number of its recipe."""
        if len(self._recipes) > MOST_RECIPES:
            self._recipes.clear()
        made: dict[Buffer, int] = {}
        arithmetic = context.target.name, context.flush_subnormals

        def origin(buffer: Buffer) -> Hashable:
            if buffer.constant is not None:
                return ref(buffer.constant.packed)
            return embedded[buffer].tobytes() if buffer in embedded else made.get(buffer)

        def is_foldable(step: Step) -> bool:
            if step.writes & flow.external or not all(origin(buffer) is not None for buffer in step.reads):
                return False
            if len(step.writes) > 1 and any(len(flow.writers(buffer)) > 1 for buffer in step.writes):
                return False
            return _is_worth_keeping(step) and (self._widens or not _widens_in_vain(flow, step))

        def recipe(step: Step, buffer: Buffer) -> Hashable:
            form = map_views(step.form, lambda view: in_buffer(view, view.buffer is buffer or (origin(view.buffer),)))
            return form, repr(step.form.epilogue.numbers)

        for number, step in flow:
            if not is_foldable(step):
                continue
            recipes = {}
            for buffer in step.writes:
                numbers = sorted(flow.writers(buffer))
                if numbers[-1] == number < min(flow.readers(buffer), default=0):
                    writers = [flow[each] for each in numbers]
                    if all(map(is_foldable, writers)) and any(writer.reads for writer in writers):
                        recipes[buffer] = arithmetic, buffer.nbytes, *(recipe(writer, buffer) for writer in writers)
            if len(recipes) == len(step.writes):
                made |= {buffer: self._recipes.setdefault(key, next(self._numbers)) for buffer, key in recipes.items()}
        return made

    def _value(
        self, flow: Flow, buffer: Buffer, recipe: int, embedded: Mapping[Buffer, np.ndarray], context: Context
    ) -> Packed:
        if (packed := self._values.get(recipe)) is not None:
            return packed
        numbers, waiting, sources = set[int](), [buffer], dict[Buffer, np.ndarray]()
        while waiting:
            each = waiting.pop()
            if each.constant is not None or each in embedded:
                sources[each] = embedded[each] if each in embedded else each.constant.packed._fold_source()
            for number in flow.writers(each) - numbers:
                numbers.add(number)
                waiting += flow[number].reads
        written = next(view for view in flow[max(numbers)].form.epilogue.outputs if view.buffer is buffer)
        check_size(buffer.nbytes)
        value = np.zeros(buffer.nbytes // written.dtype.size, written.dtype.numpy)
        plain = {source: Buffer() for source in sources}  # so that no layout of theirs is made and kept
        forms = [flow[number].renamed(plain).form for number in sorted(numbers)]
        arrays = {buffer: value, **{plain[source]: array for source, array in sources.items()}}
        context.run(forms, arrays, context.flush_subnormals)
        self._values[recipe] = packed = Packed(value)
        return packed


def _is_worth_keeping(step: Step) -> bool:
    form = step.form
    if not has_epilogue(form) or (isinstance(form, Contraction) and form.scales):
        return False
    read = sum(view.distinct().size for view in inputs_of(form))
    return bool(form.epilogue.outputs[0].distinct().size <= max(read, SMALL))


def _widens_in_vain(flow: Flow, step: Step) -> bool:
    out, inputs = step.form.epilogue.outputs[0], inputs_of(step.form)
    read = sum(view.distinct().size * view.dtype.bits for view in inputs)
    if out.size <= SMALL or out.size * out.dtype.bits <= read:
        return False
    return not all(isinstance(flow[number].form, Convolution) for number in flow.readers(out.buffer))
