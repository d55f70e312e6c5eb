"""The table of every driver's flags, their defaults and the form of its problems."""

from dataclasses import dataclass
from functools import cached_property

from dnnjit.bench.syntax import attributes, graphs, problems, values
from dnnjit.bench.syntax.tags import tag
from dnnjit.bench.syntax.values import Parser, boolean, dims, dtype, letters, natural, one_of, pattern, real, several

MAX_INPUTS = 1024


@dataclass(frozen=True)
class Flag:
    parse: Parser
    default_text: str = ""
    listed: bool = True  # whether commas separate alternatives

    @cached_property
    def default(self) -> object:
        return self.parse(self.default_text)


@dataclass(frozen=True)
class Grammar:
    problem: problems.ProblemParser
    own_flags: dict[str, Flag]

    @cached_property
    def flags(self) -> dict[str, Flag]:
        return self.own_flags | COMMON


def _text(regex: str, example: str) -> Flag:
    return Flag(pattern(f"({regex})?", example))


# These steer oneDNN's dispatcher or benchdnn's own machinery. They are read, and change nothing.
WITHOUT_EFFECT = ("skip-impl", "impl", "check-ref-impl", "allow-enum-tags-only", "fast-ref", "mem-check", "canonical")

COMMON = {
    **dict.fromkeys(WITHOUT_EFFECT, Flag(str, listed=False)),
    "match": Flag(values.regex, listed=False),
    "engine": Flag(pattern(r"(cpu|gpu|opencl|sycl|cuda)(:[0-9]+)?", "cpu:0"), "cpu", listed=False),
    "attr-post-ops": Flag(attributes.post_ops),
    "attr-scales": Flag(attributes.quantization(real, "f32")),
    "attr-zero-points": Flag(attributes.quantization(values.integer, "s32")),
    "attr-precomputed-reductions": Flag(attributes.quantization(values.integer, "s32")),
    "attr-dropout": Flag(attributes.dropout),
    "attr-fpmath": Flag(attributes.fpmath, "strict"),
    "attr-acc-mode": Flag(one_of("strict relaxed any f32 f16 s32"), "strict"),
    "attr-rounding-mode": Flag(attributes.rounding),
    "attr-scratchpad": Flag(one_of("library user"), "library"),
    "attr-deterministic": Flag(boolean, "false"),
}
SYNONYMS = {"bia_dt": "bia-dt"}

direction = one_of("fwd_b fwd_d fwd_i bwd_d bwd_w bwd_wb bwd_dw")
DIR = {"dir": Flag(direction, "FWD_D")}
MB = {"mb": Flag(natural, "0")}
INPLACE = {"inplace": Flag(boolean, "false")}
AXIS = {"axis": Flag(natural, "1")}
FALSE = Flag(boolean, "false")
DT, DT_PAIR, DT_LIST = Flag(dtype, "f32"), Flag(several(dtype, 2), "f32"), Flag(several(dtype), "f32")
ABX, ANY, TAG_LIST = Flag(tag, "abx"), Flag(tag, "any"), Flag(several(tag), "abx")
DATA = DIR | MB | {"dt": DT, "tag": ABX}
CONVERSION = {"sdt": DT, "ddt": DT, "stag": ABX, "dtag": ANY}
WEIGHTED = {
    "dt": Flag(several(dtype, 3), "f32"),
    "bia-dt": Flag(values.optional_dtype, "undef"),
    **dict.fromkeys(("stag", "wtag", "dtag"), ANY),
    "strides": Flag(several(dims, 3)),
}
LAYER = WEIGHTED | MB | {"dir": Flag(direction, "FWD_B")}
CONVOLUTION = LAYER | {"alg": Flag(one_of("direct wino auto", "convolution_", "deconvolution_"), "direct")}
SPARSE = r"((csr|coo|packed)(\+[0-9.]+)?)?"
NORMS = "norm_lp_max norm_lp_sum norm_lp_power_p_max norm_lp_power_p_sum"
POOLING = "max avg_np avg_p avg_exclude_padding avg_include_padding"
CELLS = "vanilla_rnn vanilla_lstm vanilla_gru lbr_gru vanilla_augru lbr_augru"

MATMUL = WEIGHTED | {
    "bia_mask": Flag(natural, "2"),
    "runtime_dims_masks": Flag(several(natural, 2), "0"),
    "encoding": _text(f"{SPARSE}:{SPARSE}:{SPARSE}", "csr+0.99::"),
    "grouped": _text(r"[0-9]+:[0-9]+:[0-9]+(\+[0-9]+)*(:[0-9]+)?", "0:2:8+8"),
}
ELTWISE = {
    "alg": Flag(one_of([*attributes.ELTWISE, *attributes.FROM_DST], "eltwise_"), "relu"),
    "alpha": Flag(real, "0"),
    "beta": Flag(real, "0"),
}
BINARY = {
    "sdt": DT_LIST,
    "stag": TAG_LIST,
    "alg": Flag(one_of([*attributes.BINARY, "select"], "binary_"), "add"),
}
LNORM = {
    "dt": DT_PAIR,
    "tag": Flag(several(tag, 2), "abx:any"),
    "stat_tag": ANY,
    "ss_dt": DT,
    "flags": Flag(letters("GCHM")),
}
REDUCTION = {
    "alg": Flag(one_of(f"max min sum mul mean {NORMS}", "reduction_"), "sum"),
    "p": Flag(real, "1"),
    "eps": Flag(real, "0"),
}
REORDER = {
    "dtag": ABX,
    "strides": Flag(several(dims, 2)),
    "runtime-dim-mask": Flag(natural, "0"),
    "oflag": _text(r"(s8s8_comp|zp_comp):[0-9]+(\+(s8s8_comp|zp_comp):[0-9]+)?", "zp_comp:1"),
    "cross-engine": Flag(one_of("none cpu2gpu gpu2cpu"), "none"),
}
RNN = MB | {
    "prop": Flag(direction, "FWD_I"),
    "cfg": Flag(pattern(r"(f32|bf16|f16|[su]8)+", "u8u8u8f32"), "f32"),
    "alg": Flag(one_of(CELLS), "vanilla_rnn"),
    "activation": Flag(one_of("undef relu logistic tanh"), "relu"),
    "direction": Flag(one_of("left2right right2left concat sum"), "left2right"),
    "scaling": Flag(one_of("none common per_oc"), "none"),
    "flags": Flag(letters("O")),
    "tag": Flag(several(tag, 3), "abx:any:abx"),
    **dict.fromkeys(("skip-nonlinear", "trivial-strides", "with-peephole", "with-projection"), FALSE),
    **dict.fromkeys(("l", "t"), Flag(natural, "0")),
}
BRGEMM = WEIGHTED | {
    "bs": Flag(natural, "1"),
    "alpha": Flag(real, "1"),
    "beta": Flag(real, "0"),
    "ld": Flag(several(dims, 3)),
    "brgemm-attr": _text(r"\w+:\w+(\+\w+:\w+)*", "use_uker:1"),
    "batch-kind": Flag(one_of("addr offs"), "addr"),
}
SDPA = DIR | {
    "dt": DT_LIST,
    **dict.fromkeys(("qtag", "ktag", "vtag", "dtag"), ABX),
    "mask": Flag(one_of("none buffer buffer_1d buffer_2d causal_top_left causal_bottom_right"), "none"),
    "mdt": DT,
    "scale": Flag(one_of("library mul div"), "library"),
}
GRAPH = MB | {
    "dt": Flag(graphs.types, "undef"),
    "in-shapes": Flag(graphs.by_id(graphs.shape_and_layout)),
    "op-attrs": Flag(graphs.by_id(graphs.op_attributes)),
    "op-kind": Flag(graphs.by_id(str)),
    "tensor-property": Flag(graphs.by_id(one_of("undef variable constant host_scalar"))),
    "expected-n-partitions": Flag(natural, "1"),
}


SHAPE = problems.shapes()
FILTERS = ("ic oc", {"g": 0, "mb": 2}, "iokspd")  # g0 stands for weights without a group dimension

GRAMMARS = {
    "binary": Grammar(problems.broadcast_shapes, CONVERSION | INPLACE | BINARY),
    "bnorm": Grammar(
        problems.sizes("ic", {"mb": 2, "eps": 1 / 16}, "i"), DATA | INPLACE | {"flags": Flag(letters("GCHRA"))}
    ),
    "brgemm": Grammar(problems.product_shapes, BRGEMM),
    "concat": Grammar(problems.shapes(1, MAX_INPUTS), CONVERSION | AXIS | {"stag": TAG_LIST}),
    "conv": Grammar(problems.sizes(*FILTERS, problems.window), CONVOLUTION),
    "deconv": Grammar(problems.sizes(*FILTERS, problems.transposed_window), CONVOLUTION),
    "eltwise": Grammar(SHAPE, DATA | INPLACE | ELTWISE),
    "gnorm": Grammar(
        problems.sizes("ic", {"g": 1, "mb": 2, "eps": 1 / 16}, "i"),
        DATA | INPLACE | {"dt": DT_PAIR, "tag": LNORM["tag"], "flags": Flag(letters("GCH"))},
    ),
    "graph": Grammar(graphs.problem, GRAPH),
    "ip": Grammar(problems.sizes("ic oc", {"mb": 2}, "i"), LAYER),
    "lnorm": Grammar(SHAPE, DIR | INPLACE | LNORM),
    "lrn": Grammar(
        problems.sizes("ic ls", {"mb": 2, "ls": 5, "alpha": 1 / 8192, "beta": 0.75, "k": 1.0}, "i"),
        DATA | {"alg": Flag(one_of("across within"), "across")},
    ),
    "matmul": Grammar(problems.product_shapes, MATMUL),
    "pool": Grammar(
        problems.sizes("ic", {"mb": 2}, "iokspd", problems.window),
        DATA | {"dt": DT_PAIR, "alg": Flag(one_of(POOLING, "pooling_"), "max")},
    ),
    "prelu": Grammar(problems.shapes(2, 2), DIR | {"sdt": DT_PAIR, "stag": Flag(several(tag, 2), "abx:any")}),
    "reduction": Grammar(problems.shapes(2, 2), CONVERSION | REDUCTION),
    "reorder": Grammar(SHAPE, CONVERSION | REORDER),
    "resampling": Grammar(
        problems.sizes("ic", {"mb": 2}, "io", problems.resized),
        DIR | MB | {"sdt": DT, "ddt": DT, "tag": ABX, "alg": Flag(one_of("nearest linear", "resampling_"), "nearest")},
    ),
    "rnn": Grammar(problems.sizes("sic", {"l": 1, "t": 1, "mb": 2, "slc": 0, "dhc": 0, "dic": 0}), RNN),
    "sdpa": Grammar(problems.shapes(3, 3), SDPA),
    "shuffle": Grammar(SHAPE, DATA | AXIS | {"group": Flag(natural, "1")}),
    "softmax": Grammar(
        SHAPE, CONVERSION | DIR | MB | INPLACE | AXIS | {"alg": Flag(one_of("softmax logsoftmax"), "softmax")}
    ),
    "sum": Grammar(
        SHAPE, CONVERSION | INPLACE | {"sdt": DT_LIST, "stag": TAG_LIST, "scales": Flag(several(real), "1")}
    ),
    "zeropad": Grammar(SHAPE, {"dt": DT, "tag": ABX}),
}
