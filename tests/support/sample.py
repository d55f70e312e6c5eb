"""`python -m support.sample LEVEL`: the sweep of tails, and a few problems of every kernel family, in an emulator."""

import os
import sys

from dnnjit.bench.outcome import Status
from dnnjit.bench.syntax.cases import parse
from dnnjit.bench.trial import Trial, run_case
from support import footprints
from support.emulators import emulate

SHORT = """
    --matmul --dt=f32,bf16,u8:s8:s32 --attr-post-ops=relu 13x70:70x37
    --conv --stag=axb --dtag=axb --alg=wino mb1ic16ih9oc20kh3ph1
    --conv --stag=axb --dtag=axb g19mb1ic19ih9oc19kh3ph1
    --softmax --sdt=f16 --ddt=bf16 5x67
"""
LONG = """
    --matmul --dt=f64,f16,f8_e4m3:f8_e5m2:f32,s8:s8:s8,u8:u8:f32 --attr-post-ops=gelu_erf 13x70:70x37
    --matmul --dt=f32:s4:f32,f32:u4:f32,bf16:s8:bf16 --attr-scales=wei:per_oc --attr-fpmath=bf16:true 2x64:64x35
    --matmul --dt=bf16,f16,s8:s8:s32 --bia-dt=f32 35x70:70x37
    --matmul --wtag=ba --dt=f32,u8:s8:f32 1x131:131x21
    --conv --stag=axb --dtag=axb --dt=f32,bf16,u8:s8:u8 mb1ic10ih9oc20kh3sh2ph1
    --conv --stag=abx --dtag=abx mb1ic3ih17oc9kh3ph1
    --conv --dir=BWD_D,BWD_WB mb2ic10ih7oc20kh3ph1
    --deconv mb1ic9ih5oc7kh3sh2
    --pool --alg=max,avg_np --dt=f32,u8 --tag=axb mb1ic19ih9kh3sh2ph1
    --resampling --alg=linear mb1ic5ih4oh9
    --lrn mb1ic19ih3
    --eltwise --alg=tanh,log --dt=f32,f16 3x67
    --eltwise --alg=round 3x67
    --binary --alg=max --sdt=s8:u8 --ddt=s32 5x67:1x67
    --lnorm --dir=FWD_D,BWD_DW --flags=CH 5x67
    --bnorm --tag=axb mb3ic19ih4
    --reduction --alg=sum,max 19x67:1x67
    --reorder --sdt=f32 --ddt=bf16,f8_e4m3,s4 --stag=ab --dtag=ba 20x36
    --reorder --stag=abx --dtag=aBx16b 2x19x5
    --rnn --alg=VANILLA_LSTM --prop=FWD_I l1t3mb2sic19
    --rnn --alg=VANILLA_RNN --activation=TANH --prop=BWD_DW l1t2mb2sic9
    --matmul --dt=f32:f8_e4m3:f32,f32:f4_e2m1:f32 --attr-scales=wei:per_oc --attr-fpmath=bf16:true 1x64:64x19
    --conv --stag=axb --dtag=axb --alg=wino --dt=u8:s8:s32 mb1ic34ih6oc16kh3ph1
    --brgemm --dt=u8:s8:f32 --bs=2 5x68:68x9
    --sdpa 1x2x19x16:1x1x16x21:1x1x21x8
"""


def main(level, *extent):
    failures = 0
    with emulate(level):
        for lanes in footprints.LANES if extent else footprints.LANES[:2]:
            footprints.check(lanes)
        for line in (SHORT + LONG * bool(extent)).splitlines():
            for case in parse(line.split()) if line.strip() else ():
                outcome = run_case(case, Trial())
                if outcome.status is not Status.PASSED:
                    failures += 1
                    print(level, line.strip(), outcome.status.name, outcome.reason, file=sys.stderr, flush=True)
    os._exit(min(failures, 1))  # Bochs's bindings complain at length of an orderly end


if __name__ == "__main__":
    main(*sys.argv[1:])
