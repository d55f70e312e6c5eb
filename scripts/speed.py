"""Races dnnjit against its peers on the layers of real networks, and writes the tables of timings.

Exits with 1 where a case gives wrong values.
"""

import argparse
import sys
from pathlib import Path

from dnnjit.bench.errors import UsageError
from dnnjit.bench.outcome import Status
from dnnjit.bench.peers import PEERS, implementation
from dnnjit.bench.reports import markdown
from dnnjit.bench.reports.records import RunResults
from dnnjit.bench.reports.terminal import race_rows, status_line, verdicts, with_progress
from dnnjit.bench.syntax.cases import parse
from dnnjit.bench.trial import Trial
from dnnjit.bench.workers import run_cases
from dnnjit.cli import guarded
from dnnjit.frontends.limits import describe, measure_limits

ROOT = Path(__file__).resolve().parents[1]
NETWORKS = ("resnet_50", "vgg_19", "mobilenet", "mobilenet_dw", "resnext_101", "unet", "1d_wavenet")
# The words of each race. A batch file is named from the folder of benchdnn's inputs.
RACES = [
    "--matmul --batch=matmul/shapes_bert",
    "--matmul --batch=matmul/shapes_2d_ci",
    "--ip --batch=ip/shapes_bert_large",
    "--ip --mb=1,64 --batch=ip/shapes_bert",
    "--eltwise --alg=relu,exp,tanh,logistic,gelu_erf,gelu_tanh 64x1024 4096x1024",
    "--binary 1024x1024:1024x1024 1024x1024:1x1024 1024x1024:1024x1",
    "--softmax --alg=SOFTMAX,LOGSOFTMAX 1536x128 64x32000",
    "--lnorm --dir=FWD_I --flags=CH,CM 128x768 4096x1024",
    *(f"--conv --alg=auto --mb=1,8 --batch=conv/shapes_{network}" for network in NETWORKS),
    "--conv --alg=auto --mb=1 --batch=conv/shapes_3d_unet",  # at batch 8, both sides' arrays need over 24 GB
    "--deconv mb1ic256ih28oc128kh2sh2 mb1ic128ih32oc64kh4sh2ph1",
    "--pool --dir=FWD_I --tag=axb --alg=max,avg_np mb8ic64ih112oh56kh3sh2ph1 mb8ic2048ih7kh7",
    "--resampling --dir=FWD_I --tag=axb --alg=nearest,linear mb1ic64ih64oh128",
    "--lrn --dir=FWD_I --tag=axb mb8ic96ih55",
    "--bnorm --dir=FWD_I --tag=abx,axb --flags=CH,GCHR mb8ic64ih56 mb8ic17ih112",
    "--gnorm --dir=FWD_I --tag=abx,axb --flags=CH g32mb2ic320ih64",
    "--prelu --dir=FWD_I --stag=abx:any,axb:any 8x64x56x56:1x64x1x1",
    "--reduction --alg=sum,max 4096x1024:4096x1 4096x1024:1x1024 4096x1024:1x1",
    "--reorder --stag=abx --dtag=axb,aBx16b 8x64x56x56 8x3x224x224 8x17x112x112",
    "--concat --stag=abx,axb 8x64x56x56:8x32x56x56",
    "--sum --sdt=f32:f32,f32:f32:f32:f32 8x64x56x56",
    "--shuffle --tag=abx,axb --group=4 8x116x56x56",
]
HEAD = """# Speed

Measured by `make bench`; [bench.md](bench.md) describes the method. Each time is the best seen, in f32.
*Roofline* is the share of this machine's measured limit, and *speed-up* is the peer's time over dnnjit's.
Each heading gives the arguments of `dnnjit bench --mode=P --vs {peers}`, run in the folder of benchdnn's inputs.

{machine}
- FMA peak: {gflops:.0f} GFLOP/s
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drivers", nargs="*", metavar="DRIVER", help="default: all")
    parser.add_argument("--vs", nargs="+", choices=PEERS, default=["onednn"])
    parser.add_argument("--inputs", type=Path, default=ROOT.parent / "shared/benchdnn", help="benchdnn's input files")
    parser.add_argument("--output", type=Path, default=ROOT / "docs/speed.md")
    options = parser.parse_args()
    races = [race for race in RACES if not options.drivers or race.split()[0][2:] in options.drivers]
    if not races:
        raise UsageError(f"no race for {', '.join(options.drivers)}")
    for peer in options.vs:
        implementation(peer)
    trial, limits, wrong = Trial(check=False, timed=True, peers=tuple(options.vs)), measure_limits(), False
    machine = markdown.machine(describe())
    sections = [HEAD.format(peers=",".join(options.vs), machine=machine, gflops=limits.flops / 1e9).rstrip()]
    for race in races:
        cases = parse(word.replace("--batch=", f"--batch={options.inputs}/") for word in race.split())
        results = RunResults(list(with_progress(run_cases(cases, trial), len(cases), race)), trial.peers, limits)
        for index, outcome in enumerate(results.outcomes):
            if outcome.status in (Status.FAILED, Status.INVALID_ARGUMENTS):
                print(status_line(index, outcome))
                wrong = True
        notes = [*verdicts(results)] if results.timed() else []
        if missing := len(cases) - len(results.timed()):
            notes.append(f"{missing} of {len(cases)} cases are unimplemented or failed")
        print(f"{race}: {'; '.join(notes)}", flush=True)
        sections += [f"## `{race}`", "\n".join(f"- {note}" for note in notes)]
        sections += [markdown.table(race_rows(results))] if results.timed() else []
        options.output.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return int(wrong)


if __name__ == "__main__":
    sys.exit(guarded(main))
