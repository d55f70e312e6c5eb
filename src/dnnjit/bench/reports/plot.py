"""The roofline, and the speed-up over each peer, as one picture."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dnnjit.bench.outcome import Measurement
from dnnjit.bench.reports.records import RunResults
from dnnjit.bench.reports.terminal import labels
from dnnjit.frontends.limits import Limits

MAX_LABELLED_CASES = 60
MAX_LABEL_LENGTH = 60


def _roofline(axes: Axes, measured: list[Measurement], peers: list[str], limits: Limits) -> None:
    """Rate against intensity where the cases do arithmetic, and else bandwidth against size."""
    measured = [case for case in measured if case.bytes_moved]
    arithmetic = all(case.flops for case in measured)
    work = np.array([case.flops if arithmetic else case.bytes_moved for case in measured], float)
    x = work / [case.bytes_moved for case in measured] if arithmetic else work
    span = np.geomspace(min(x.min(initial=np.inf) / 4, 0.25 if arithmetic else 1e3), x.max(initial=1) * 4, 200)
    for level, style in zip(limits.bandwidths, (":", "-.", "--", "-")):
        roof = np.minimum(span * level.read, limits.flops) if arithmetic else np.full_like(span, level.copy)
        axes.plot(span, roof / 1e9, style, color="gray", linewidth=1, label=level.level)
    for number, peer in enumerate(peers, 1):
        seconds = [case.peers[peer].timing.best if peer in case.peers else np.nan for case in measured]
        axes.plot(x, work / seconds / 1e9, "x", color=f"C{number}", label=peer)
    axes.plot(x, work / [case.seconds for case in measured] / 1e9, "o", color="C0", fillstyle="none", label="dnnjit")
    names = ("FLOP per byte", "GFLOP/s") if arithmetic else ("bytes moved", "GB/s")
    axes.set(xscale="log", yscale="log", xlabel=names[0], ylabel=names[1], title="Roofline")
    axes.legend(fontsize="small")


def _speed_ups(axes: Axes, measured: list[Measurement], peers: list[str], names: list[str]) -> None:
    rows, height = np.arange(len(measured)), 0.8 / len(peers)
    for number, peer in enumerate(peers):
        ratios = np.array([case.speed_up(peer) or np.nan for case in measured])
        centres = rows - 0.4 + (number + 0.5) * height
        axes.barh(centres, ratios - 1, height, left=1, color=f"C{number + 1}", label=f"over {peer}")
    axes.axvline(1, color="black", linewidth=1)
    if len(names) <= MAX_LABELLED_CASES:
        axes.set_yticks(rows, [name[-MAX_LABEL_LENGTH:] for name in names], fontsize="x-small", parse_math=False)
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    low, high = axes.get_xlim()
    axes.set(xlim=(min(low, 0.5), max(high, 2)), xlabel="the peer's time over dnnjit's", title="Speed-up")
    axes.legend(fontsize="small")


def draw(results: RunResults, limits: Limits, path: Path) -> None:
    measured = [outcome.measurement for outcome in results.outcomes if outcome.measurement]
    peers = [peer for peer in results.peers if results.speed_ups(peer)]
    height = max(4.5, 0.2 * min(len(measured), MAX_LABELLED_CASES))
    figure = Figure(figsize=(14 if peers else 7, height), layout="constrained")
    panels = figure.subplots(1, 2 if peers else 1, squeeze=False)[0]
    _roofline(panels[0], measured, peers, limits)
    if peers:
        _speed_ups(panels[1], measured, peers, labels(results))
    figure.savefig(path, dpi=120)
