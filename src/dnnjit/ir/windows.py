"""The forms that slide a window over spatial axes. Their views have the channels last, whatever the strides."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.ir.dots import Dot
from dnnjit.ir.epilogue import Epilogue
from dnnjit.ir.families import ReadsItsViews


class Window(NamedTuple):
    """Along one axis, tap t of output o reads input `o * stride + t * dilation - before`, or padding."""

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    skips: bool = False  # whether a tap in the padding is no term at all, rather than its weight times zero

    def span(self, outputs: int = 1) -> int:
        """The inputs from the first to the last that so many neighbouring outputs read."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def is_centred(self) -> bool:
        """Whether each output reads its own position and as many neighbours on either side."""
        return self == Window(2 * self.before + 1, before=self.before)

    def is_padded(self, inputs: int, outputs: int) -> bool:
        return self.before > 0 or self.span(outputs) - self.before > inputs


@dataclass(frozen=True)
class Convolution(ReadsItsViews):
    """RESULT[g, n, o..., c] = sum over taps t and channels i of x[g, n, window(o, t)..., i] * w[g, t..., i, c]."""

    x: View
    w: View
    windows: tuple[Window, ...]
    epilogue: Epilogue
    compute_type: DType
    algorithm: str = "auto"
    dot: Dot | None = None  # set by a planner, once x and w are packed in VNNI groups for it

    @property
    def layer(self) -> Hashable:
        """What stays the same when only the size of the images changes."""
        return self.w.shape, self.windows, self.epilogue.values, self.x.order


@dataclass(frozen=True)
class Stencil(ReadsItsViews):
    """RESULT[n, o..., c] joins x[n, window(o, t)..., c] over the taps t that are not padding.

    `kind` is "max", "max_skipping_nan", "sum", "squares", or "weighted" by w[t..., i, c]. A weighted result runs over
    the `i` inputs of its own group as well: each `group` neighbouring results share theirs.

    There may be an axis of blocks of channels before n, which w then has too.
    """

    x: View
    windows: tuple[Window, ...]
    epilogue: Epilogue
    compute_type: DType
    kind: str
    w: View | None = None
    group: int = 1

    @property
    def reduction(self) -> str:
        return "sum" if self.kind in ("squares", "weighted") else self.kind

    @property
    def has_blocks(self) -> bool:
        return self.x.rank > len(self.windows) + 2

    @property
    def layer(self) -> Hashable:
        return self.kind, self.epilogue.shape[-1], self.windows, self.epilogue.values, self.x.order


@dataclass(frozen=True)
class ChannelSums(ReadsItsViews):
    """RESULT[..., b, p, i] sums pixel p of x, or its squares, over the channels up to `reach` away.

    Element i of block b is channel b * (the block's length) + i. Those from `channels` on are padding, and no terms.
    With several blocks, their length is a power of two, and no less than `reach`.
    """

    x: View
    channels: int
    reach: int
    squares: bool
    epilogue: Epilogue
    compute_type: DType


class Taps(NamedTuple):
    """Along one axis, output o is the sum over t of `weights[o, t]` times input `indices[o, t]`. Indices never fall."""

    indices: View  # s64
    weights: View | None  # None: one tap, taken as it is


@dataclass(frozen=True)
class Interpolation(ReadsItsViews):
    """RESULT[n..., o..., c] from x[n..., i..., c], with taps of its own for each output position."""

    x: View
    taps: tuple[Taps, ...]
    epilogue: Epilogue
    compute_type: DType
