"""Rewrites a graph's forms into fewer."""

from dataclasses import dataclass


@dataclass
class Step:
    form: object
    names: tuple

    @staticmethod
    def of(form, names):
        return Step(form, names)


class Folded:
    pass


def optimized(steps, external, aliases, embedded, folded):
    return steps, []
