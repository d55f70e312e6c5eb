"""oneDNN as a peer: weights reordered beforehand, and activations in whichever layout it runs fastest."""

from functools import partial

from dnnjit.bench.backward import BackwardCall
from dnnjit.bench.blocking import BlockedCopies
from dnnjit.bench.call import Call, Contender, RecurrentCall
from dnnjit.bench.dtypes import is_nibble
from dnnjit.bench.errors import Unsupported
from dnnjit.bench.peers import onednn_api as api
from dnnjit.bench.peers import onednn_backward, onednn_recurrent
from dnnjit.bench.peers.onednn_forward import Setup, descriptor_of, forward_creation

CHOOSE_ACTIVATIONS = ("conv", "deconv")  # these may prefer blocked activations


def _forward(call: Call, free_activations: bool) -> Contender:
    setup = Setup(call, free_activations)
    primitive = api.DnnlPrimitive(descriptor_of(setup, forward_creation(setup)), setup.arrays, setup.free)
    return primitive.contender(lambda: setup.copies.written() | setup.statistics)


def _zero_padding(call: Call) -> Contender:
    """oneDNN has no primitive for this, only a function that it exports for its own tests."""
    copies = BlockedCopies(call)
    run = partial(api.invoke, "impl_zero_pad", api.memory(copies.outputs[0]), api.STREAM)
    copies.soil_outputs()
    return Contender.of("zero_pad", run, lambda _: copies.written())


def prepare(call: Call) -> list[Contender]:
    """With the case's layout of activations and, where oneDNN may prefer another, with its own."""
    if is_nibble(call.dst.values.dtype):
        raise Unsupported("a 4-bit result")
    if isinstance(call, RecurrentCall):
        return onednn_recurrent.prepare(call.fresh())
    if call.op == "zero_padding":
        return [_zero_padding(call.fresh())]
    forward, contenders, refusal = getattr(call, "forward", call), [], Unsupported()
    may_choose = forward.op in CHOOSE_ACTIVATIONS and (forward.given[0].free or forward.dst.free)
    for free in (False, True)[: 1 + may_choose]:
        try:
            if isinstance(own := call.fresh(), BackwardCall):
                contenders.append(onednn_backward.contender(own, free))
            else:
                contenders.append(_forward(own, free))
        except Unsupported as error:
            refusal = error
    if not contenders:
        raise refusal
    return contenders
