"""Moves whose one side is addressed through an array of indices."""

from dataclasses import dataclass

from dnnjit.core.dtypes import DType
from dnnjit.core.view import View
from dnnjit.ir.epilogue import Epilogue


@dataclass(frozen=True)
class Indexed:
    """RESULT = source, then the epilogue, at every position of `indices`. All three have one shape.

    View i of (source, *epilogue.views) lies `steps[i]` bytes further on for each unit of the index there. An index runs
    from -extent to extent - 1, and a negative one counts from the end. Where two positions write one element, the
    later does so last.
    """

    source: View
    indices: View
    steps: tuple[int, ...]
    extent: int
    epilogue: Epilogue
    compute_type: DType
    scatters: bool  # whether it is the epilogue that is indexed, so that some of its output is left as it was
    is_integer: bool = False  # whether RESULT is a 64-bit integer, not a float
    message: str = ""  # where the form is there only to check its indices, the error message for a bad one

    @property
    def operands(self) -> tuple[View, ...]:
        return self.source, self.indices, *(self.epilogue.views if self.scatters else ())

    @property
    def allowed(self) -> tuple[int, int, str]:
        """The least and the greatest index, and the message about any other."""
        advice = f"use {-self.extent} to {self.extent - 1}" if self.extent else "it has no elements"
        return -self.extent, self.extent - 1, self.message or f"an index lies outside its axis; {advice}"
