"""Draws random problems in benchdnn's language: every primitive and direction, in many types, layouts and sizes."""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial

SMALLEST, LARGEST = 2**7, 12 * 2**20  # elements of a tensor; the largest in f32 passes most last-level caches
LEAST_PRODUCTS, MOST_PRODUCTS = 2**11, 2**30  # multiplications
LARGEST_WITHIN = 2**14  # of an LRN within a channel, whose gradient costs oneDNN the square of its window
BLOCKED = ("aBx8b", "aBx16b")
# Each table gives the weight with which a choice is drawn.
FLOATS = {"f32": 8, "bf16": 1, "f16": 1}
ANY_TYPE = FLOATS | {"s8": 1, "u8": 1}
PRODUCT_TYPES = FLOATS | {"u8:s8:u8": 1, "u8:s8:f32": 1, "s8:s8:s32": 1}
IMAGE_TAGS = {"abx": 4, "axb": 4, **dict.fromkeys(BLOCKED, 1)}
POST_OPS = {"": 6, "relu": 2, "gelu_erf": 1, "sum+relu": 1, "add:f32:per_oc": 1}
ACTIVATIONS = "relu tanh elu:1 gelu_erf gelu_tanh swish:1 logistic exp hardswish:0.25:0.5 mish soft_relu:1 clip:0:6"
REDUCTIONS = ("sum", "sum", "mean", "max", "min")


def _is_prime(number: int) -> bool:
    return all(number % factor for factor in range(2, math.isqrt(number) + 1))


def _text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _spatial(**sizes: Sequence[int]) -> str:
    """`i=(5, 7)` gives `ih5iw7`."""
    return "".join(f"{key}{axis}{n}" for key, ns in sizes.items() for axis, n in zip("dhw"[-len(ns) :], ns))


class Draw(random.Random):
    def pick(self, weights: dict) -> str:
        return self.choices(list(weights), list(weights.values()))[0]

    def scale(self, low: float, high: float) -> float:
        """Uniform in the logarithm."""
        return low * (high / low) ** self.random()

    def near(self, size: float) -> int:
        """A power of two, a prime, a multiple of 16 or any number, about `size`."""
        number = max(1, round(size))
        match self.randrange(4):
            case 0:
                return 1 << round(math.log2(number))
            case 1:
                return next(n for n in range(number, 2 * number + 1) if _is_prime(n))
            case 2 if number >= 16:
                return number // 16 * 16
        return number

    def extents(self, product: float, shares: Sequence[float]) -> list[int]:
        """Sizes of about this product. On average each has its share of the logarithm."""
        parts = [self.gammavariate(3 * share, 1) for share in shares]
        return [self.near(max(product, 1) ** (part / sum(parts))) for part in parts]

    def array(self, ranks: Sequence[int] = (2, 2, 3, 4)) -> list[int]:
        return self.extents(self.scale(SMALLEST, LARGEST), [1] * (self.choice(ranks) - 1) + [2])

    def image(self, elements: float = 0) -> list[int]:
        """Batch, channels and one to three spatial sizes, which are equal more often than not."""
        rank = self.choice((1, 2, 2, 2, 2, 3))
        batch, channels, pixels = self.extents(elements or self.scale(SMALLEST, LARGEST), (0.5, 2, 3))
        if self.random() < 0.6:
            return [batch, channels, *[self.near(pixels ** (1 / rank))] * rank]
        return [batch, channels, *self.extents(pixels, [2] * rank)]

    def direction(self, *backward: str) -> str:
        return self.choice(backward or ("BWD_D",)) if self.random() < 0.3 else "FWD_I"

    def typed(self, *backward: str, forward_types: dict = ANY_TYPE, flag: str = "dt") -> str:
        direction = self.direction(*backward)
        return f"--dir={direction} --{flag}={self.pick(forward_types if direction == 'FWD_I' else FLOATS)}"

    def weighted(self) -> str:
        """The direction, types and post-ops of a layer with weights."""
        if (direction := self.direction("BWD_D", "BWD_W", "BWD_WB")) != "FWD_I":
            return f"--dir={direction} --dt={self.pick(FLOATS)}"
        direction = self.choice(("FWD_I", "FWD_B"))
        return f"--dir={direction} --dt={self.pick(PRODUCT_TYPES)} --attr-post-ops={self.pick(POST_OPS)}"

    def broadcast(self, shape: Sequence[int]) -> list[int]:
        """One axis, all but one, or any of them."""
        axis, axes = self.randrange(len(shape)), range(len(shape))
        kept = self.choice(({axis}, set(axes) - {axis}, {n for n in axes if self.random() < 0.5}))
        return [size if n in kept else 1 for n, size in enumerate(shape)]

    def tensor(self) -> tuple[list[int], str]:
        """A row-major array, or an image in any layout."""
        return (self.array(), "abx") if self.random() < 0.4 else (self.image(), self.pick(IMAGE_TAGS))

    def product(self, shares: Sequence[float]) -> list[int]:
        """Batch, M, K and N."""
        while True:
            batch, m, k, n = self.extents(self.scale(LEAST_PRODUCTS, MOST_PRODUCTS), shares)
            if batch * max(m * k, k * n, m * n) <= LARGEST:
                return [batch, m, k, n]


def _sizes(image: Sequence[int]) -> str:
    return f"mb{image[0]}ic{image[1]}{_spatial(i=image[2:])}"


def _window(d: Draw, sizes: Sequence[int], kernels: Sequence[int]) -> tuple[str, int]:
    """The window's part of a problem, and its number of taps."""
    kernel = d.choice(kernels if len(sizes) < 3 else kernels[:-2])
    stride = 1 if d.random() < (0.2 if kernel == 2 else 0.7) else 2
    each = [min(kernel, size) for size in sizes]
    padding = [(k - 1) // 2 for k in each] if d.random() < 0.75 else [0] * len(each)
    return _spatial(k=each, s=[stride] * len(each), p=padding), math.prod(each)


def _matmul(d: Draw) -> str:
    batch, m, k, n = d.product((d.choice((1e-3, 1e-3, 1)), 1.5, 2, 2))
    lead = [batch] if batch > 1 else []
    plain, transposed = ("abc", "acb") if lead else ("ab", "ba")
    tags = f"--stag={d.pick({plain: 7, transposed: 1})} --wtag={d.pick({'any': 2, plain: 1, transposed: 1})}"
    extras = f"--bia-dt={d.choice(('undef', 'f32'))} --bia_mask={2 << len(lead)} --attr-post-ops={d.pick(POST_OPS)}"
    shapes = f"{_text([*lead, m, k])}:{_text([*lead, k, n])}"
    return f"--matmul --dt={d.pick(PRODUCT_TYPES)} {tags} --dtag={plain} {extras} {shapes}"


def _inner_product(d: Draw) -> str:
    _, m, k, n = d.product((1e-3, 1.2, 2, 2))
    return f"--ip {d.weighted()} mb{m}ic{k}oc{n}"


def _convolution(driver: str, d: Draw) -> str:
    while True:
        batch, channels, *sizes = d.image()
        window, taps = _window(d, sizes, (1, 1, 3, 3, 3, 3, 2, 5, 7))
        outputs = d.near(d.scale(8, 64) if channels < 8 else channels * d.scale(1 / 3, 3))
        groups = d.choice((1, 1, 1, 1, 1, channels, channels, d.choice((2, 4, 8, 32))))
        outputs = channels if groups == channels > 1 else -(-outputs // groups) * groups
        channels, pixels = -(-channels // groups) * groups, batch * math.prod(sizes)
        weights = channels * outputs // groups * taps
        spread = 2 ** len(sizes) if driver == "deconv" else 1
        if pixels * weights <= MOST_PRODUCTS and max(weights, pixels * outputs * spread) <= LARGEST:
            break
    tag = d.pick({"any": 4, "axb": 4, "abx": 2, "aBx8b": 1})
    problem = f"g{groups}" * (groups > 1) + f"mb{batch}ic{channels}oc{outputs}{_spatial(i=sizes)}{window}"
    algorithm = "auto" if driver == "conv" else "direct"
    return f"--{driver} {d.weighted()} --alg={algorithm} --stag={tag} --dtag={tag} {problem}"


def _pool(d: Draw) -> str:
    image = d.image()
    window = _spatial(k=image[2:]) if d.random() < 0.15 else _window(d, image[2:], (2, 2, 3, 3, 3, 5, 7))[0]
    algorithm = d.choice(("max", "max", "avg_np", "avg_p"))
    return f"--pool {d.typed()} --tag={d.pick(IMAGE_TAGS)} --alg={algorithm} {_sizes(image)}{window}"


def _resampling(d: Draw) -> str:
    image, factor = d.image(d.scale(SMALLEST, LARGEST / 8)), d.choice((0.5, 2, 2, d.scale(0.3, 2)))
    direction = d.direction()
    dtype = d.pick(ANY_TYPE if direction == "FWD_I" else FLOATS)
    flags = f"--dir={direction} --sdt={dtype} --ddt={dtype} --tag={d.pick(IMAGE_TAGS)}"
    result = _spatial(o=[max(1, round(size * factor)) for size in image[2:]])
    return f"--resampling {flags} --alg={d.choice(('nearest', 'linear'))} {_sizes(image)}{result}"


def _lrn(d: Draw) -> str:
    algorithm = d.pick({"across": 3, "within": 1})
    flags = f"{d.typed(forward_types=FLOATS)} --tag={d.pick(IMAGE_TAGS)} --alg={algorithm}"
    largest = LARGEST / 4 if algorithm == "across" else LARGEST_WITHIN
    return f"--lrn {flags} {_sizes(d.image(d.scale(SMALLEST, largest)))}ls{d.choice((3, 5, 5))}"


def _eltwise(d: Draw) -> str:
    shape, tag = d.tensor()
    algorithm, alpha, beta = [*d.choice(ACTIVATIONS.split()).split(":"), "0", "0"][:3]
    types = d.typed(forward_types=ANY_TYPE if algorithm in ("relu", "clip") else FLOATS)
    return f"--eltwise {types} --tag={tag} --alg={algorithm} --alpha={alpha} --beta={beta} {_text(shape)}"


def _binary(d: Draw) -> str:
    (shape, tag), dtype = d.tensor(), d.pick(ANY_TYPE)
    other = d.choice((shape, d.broadcast(shape)))
    tags = f"--stag={tag}:{tag if other == shape or tag not in BLOCKED else 'abx'} --dtag={tag}"
    flags = f"--sdt={dtype}:{dtype} --ddt={dtype} {tags} --alg={d.choice(('add', 'mul', 'sub', 'div', 'max', 'ge'))}"
    return f"--binary {flags} --attr-post-ops={d.pick({'': 3, 'relu': 1})} {_text(shape)}:{_text(other)}"


def _prelu(d: Draw) -> str:
    image, tag = d.image(), d.pick(IMAGE_TAGS)
    slopes = d.choice(([1, image[1]] + [1] * len(image[2:]), d.broadcast(image)))
    types = d.typed("BWD_DW", forward_types=FLOATS, flag="sdt")
    return f"--prelu {types} --stag={tag}:any {_text(image)}:{_text(slopes)}"


def _softmax(d: Draw) -> str:
    (shape, tag), direction, dtype = d.tensor(), d.direction(), d.pick(FLOATS)
    axis = d.choice((len(shape) - 1, len(shape) - 1, 1)) if tag == "abx" else 1
    flags = f"--dir={direction} --sdt={dtype} --ddt={dtype} --stag={tag} --dtag={tag} --axis={axis}"
    return f"--softmax {flags} --alg={d.pick({'SOFTMAX': 3, 'LOGSOFTMAX': 1})} {_text(shape)}"


def _normalization(driver: str, d: Draw) -> str:
    direction = d.choice(("FWD_I", "FWD_I", "FWD_D", "BWD_DW"))
    options = {"lnorm": ("CH", "CH", "CM", "C"), "bnorm": ("CH", "CHR", "GCH", "GCHR"), "gnorm": ("CH", "CH", "C")}
    flags = f"--{driver} --dir={direction} --dt={d.pick(FLOATS)} --flags={d.choice(options[driver])}"
    if driver == "lnorm":
        return f"{flags} {_text(d.array((2, 3)))}"
    image, groups = d.image(), ""
    if driver == "gnorm":
        count = min(d.choice((1, 2, 8, 32, image[1])), image[1])
        image[1], groups = image[1] // count * count, f"g{count}"
    return f"{flags} --tag={d.pick(IMAGE_TAGS)} {groups}{_sizes(image)}"


def _reduction(d: Draw) -> str:
    (shape, tag), dtype = d.tensor(), d.pick(ANY_TYPE)
    result = d.broadcast(shape)
    algorithm = d.choice((*REDUCTIONS, "norm_lp_sum --p=2") if dtype in FLOATS else REDUCTIONS)
    flags = f"--sdt={dtype} --ddt={dtype if algorithm[0] == 'm' else 'f32'} --stag={tag} --alg={algorithm}"
    return f"--reduction {flags} {_text(shape)}:{_text(result if result != shape else [1] * len(shape))}"


def _reorder(d: Draw) -> str:
    if d.random() < 0.3:
        shape = d.array()
        source, result = "abx", "".join(d.sample("abcd"[: len(shape)], len(shape)))
    else:
        shape, source, result = d.image(), d.pick(IMAGE_TAGS), d.pick(IMAGE_TAGS)
    before = d.pick(ANY_TYPE)
    after = d.pick(ANY_TYPE) if source == result or d.random() < 0.3 else before
    return f"--reorder --sdt={before} --ddt={after} --stag={source} --dtag={result} {_text(shape)}"


def _concat(d: Draw) -> str:
    (shape, tag), dtype, count = d.tensor(), d.pick(ANY_TYPE), d.choice((2, 2, 3, 4))
    axis = d.choice((1, 1, d.randrange(len(shape))))
    parts = [[*shape[:axis], d.near(shape[axis] / count), *shape[axis + 1 :]] for _ in range(count)]
    return f"--concat --sdt={dtype} --ddt={dtype} --stag={tag} --dtag={tag} --axis={axis} {':'.join(map(_text, parts))}"


def _sum(d: Draw) -> str:
    (shape, tag), dtype, count = d.tensor(), d.pick(ANY_TYPE), d.choice((2, 2, 3, 4))
    flags = f"--sdt={':'.join([dtype] * count)} --ddt={dtype} --stag={tag} --dtag={tag} --scales={d.choice((1, 0.5))}"
    return f"--sum {flags} {_text(shape)}"


def _shuffle(d: Draw) -> str:
    image, groups = d.image(), d.choice((2, 3, 4, 8))
    size = max(2, image[1] // groups)
    image[1] = size * groups
    return f"--shuffle {d.typed()} --tag={d.pick(IMAGE_TAGS)} --group={size} {_text(image)}"


def _rnn(d: Draw) -> str:
    steps, batch, units = d.near(d.scale(1, 40)), d.near(d.scale(1, 64)), d.near(d.scale(8, 512))
    layers = d.choice((1, 1, 2))
    inputs = units if layers > 1 else d.near(units * d.scale(0.3, 2))
    cell = d.pick({"VANILLA_LSTM": 3, "VANILLA_GRU": 1, "LBR_GRU": 1, "VANILLA_RNN --activation=TANH": 1})
    direction = d.pick({"left2right": 4, "right2left": 1, "concat": 1, "sum": 1})
    flags = f"--prop={d.direction('BWD_DW')} --cfg={d.pick(FLOATS)} --alg={cell} --direction={direction}"
    return f"--rnn {flags} --trivial-strides=true l{layers}t{steps}mb{batch}sic{units}slc{inputs}dhc{units}"


# How often each kind is drawn: as one of twenty primitives, but convolution and matmul as three.
KINDS: dict[Callable[[Draw], str], int] = {
    _matmul: 3,
    partial(_convolution, "conv"): 3,
    partial(_convolution, "deconv"): 1,
    **{partial(_normalization, driver): 1 for driver in ("lnorm", "bnorm", "gnorm")},
    **dict.fromkeys((_inner_product, _pool, _resampling, _lrn, _eltwise, _binary, _prelu, _softmax), 1),
    **dict.fromkeys((_reduction, _reorder, _concat, _sum, _shuffle, _rnn), 1),
}


def problem(seed: int, number: int) -> list[str]:
    """The words of one case, which depend on nothing but the two arguments."""
    draw = Draw(f"{seed}:{number}")
    return draw.choices(list(KINDS), list(KINDS.values()))[0](draw).split()
