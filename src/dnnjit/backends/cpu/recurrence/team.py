"""Tasks that take each step of a recurrence together, inside one launch.

A step is cut into pieces, and each member owns a few, so that it meets the same weights every time. A piece is claimed
by compare-and-swap. A member waits for pieces and not for members, and takes those that stay unclaimed, so the team
finishes whether its tasks run side by side or one after the other.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from dnnjit.backends.cpu.vectors import Vectors
from dnnjit.jit.kernel import Var
from dnnjit.jit.specs import Spec
from dnnjit.jit.values import Int, Value
from dnnjit.machine.control import give_way, pause
from dnnjit.machine.model import LINE

COUNTER_BYTES = 2 * LINE  # beyond the adjacent-line prefetcher
PATIENCE = 32  # pauses before a member looks at the others' claims, which takes those lines from their owners
YIELD_EVERY = 1024  # pauses: the member that holds the last piece may be waiting for this very core


@dataclass(frozen=True, kw_only=True)
class Team(Spec):
    counters: Int  # zeros at first. For each team: the pieces done, then for each piece the steps claimed
    members: Int
    each: Int  # pieces of a member

    @property
    def pieces(self) -> Int:
        return self.members * self.each

    def step(self, v: Vectors, team: Int, me: Int, step: Int, backwards: Value, alone: Var) -> Iterator[Value]:
        """The pieces that fall to this member. It ends once all of the step's are done.

        `alone` carries, from step to step, whether it had to take another's piece: then it does not wait to do so.
        """
        k, done = v.k, self.counters + team * (self.pieces + 1) * COUNTER_BYTES
        with k.scope():
            turn, count, pauses, impatient = k.var(0), k.var(0), k.var(0), alone.value
            alone.value = 0
            with k.forever() as leave:
                finished = k.var(turn.value < 0)
                with k.when(turn.value >= self.each):
                    with k.when(count.value > 0):
                        k.atomic("add", done, count.value)
                        count.value = 0
                    finished.value = k.atomic_load(done) >= (step + 1) * self.pieces
                leave(finished.value)
                is_own = turn.value < self.each
                may_claim = is_own | ((turn.value < self.pieces) & (impatient | (pauses.value >= PATIENCE)))
                with k.when(~may_claim):
                    pause(k, v.target)
                    pauses.value += 1
                    with k.when((pauses.value % YIELD_EVERY).eq(0), rare=True):
                        give_way(k, v.target)
                with k.when(may_claim):
                    # The owner starts at one end and a thief at the other.
                    owner, place = (me + turn.value // self.each) % self.members, turn.value % self.each
                    piece = owner * self.each + k.select(backwards ^ ~is_own, self.each - 1 - place, place)
                    with k.when(k.compare_exchange(done + (piece + 1) * COUNTER_BYTES, step, step + 1)):
                        yield piece
                        count.value += 1
                        alone.value |= ~is_own
                    turn.value += 1
