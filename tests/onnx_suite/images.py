"""Cases of convolution, pooling and resizing."""

import numpy as np

from onnx_suite.cases import F32, SINGLE, generator

WINDOW = {"magnitude": 32}


def window(d, rank, is_pooling=False):
    """An image's sizes, and the attributes of a window that fits it."""
    kernel, strides = d.integers(rank, 1, 3), d.maybe(d.integers(rank, 1, d.pick(3, 3, 6)))
    dilations = d.maybe(d.integers(rank, 1, 2)) if d.has("dilations") else None
    reach = (kernel - 1) * (1 if dilations is None else dilations) + 1
    auto_pad = d.pick(None, None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    pads = np.tile(kernel, 2) if is_pooling else 3
    pads = d.maybe(d.numpy.integers(0, pads, 2 * rank)) if auto_pad in (None, "NOTSET") else None
    image = tuple((reach + d.integers(rank, 0, 9 - 2 * rank)).tolist())
    return image, {
        "kernel_shape": kernel,
        "strides": strides,
        "dilations": dilations,
        "pads": pads,
        "auto_pad": auto_pad,
    }


def _is_same(attributes):
    return (attributes["auto_pad"] or "").startswith("SAME")


def crops(attributes):
    """Whether SAME may crop a convolution's image, which it never does in the reference."""
    return _is_same(attributes) and attributes["strides"] is not None and attributes["strides"].max() > 3


def convolution_shapes(d):
    """Of the image and the filters, with the attributes."""
    image, attributes = window(d, d.pick(1, 2, 2, 2, 3))
    groups, inputs, outputs = d.pick(1, 1, 2, 3), d.pick(1, 2, 3, 8), d.pick(1, 2, 3, 17)
    filters = (groups * outputs, inputs, *attributes["kernel_shape"].tolist())
    attributes |= {"group": groups, "kernel_shape": d.maybe(attributes["kernel_shape"])}
    return (d.pick(0, *[1, 2] * 6), groups * inputs, *image), filters, attributes


@generator("Conv", "ms.FusedConv")
def convolution(d):
    (image, filters, attributes), dtype = convolution_shapes(d), d.dtype()
    activations = {"Relu": None, "Tanh": None, "Sigmoid": None, "LeakyRelu": [0.2], "Clip": [-1.0, 2.0]}
    activation, parameters = d.pick(*activations.items(), ("HardSigmoid", [0.25, 0.5]))
    operands = d.terms(image, dtype), d.reals(*filters, dtype=dtype), d.maybe(d.terms(filters[:1], dtype))
    judged = WINDOW | {"disputed": crops(attributes)}
    return d.node(*operands, activation=activation, activation_params=parameters, judged=judged, **attributes)


@generator("ConvTranspose")
def transposed_convolution(d):
    ((batch, _, *image), filters, attributes), dtype = convolution_shapes(d), d.dtype()
    strides = np.ones(len(image), int) if attributes["strides"] is None else attributes["strides"]
    attributes["output_padding"] = d.maybe(d.numpy.integers(0, strides))
    if d.flag(0.3):
        attributes["output_shape"] = (np.array(image) - 1) * strides + filters[2:] + d.integers(len(image), -2, 1)
    x, bias = d.terms((batch, filters[0], *image), dtype), d.reals(filters[1] * attributes["group"], dtype=dtype)
    judged = WINDOW | {"disputed": "output_shape" in attributes or _is_same(attributes)}
    return d.node(x, d.reals(*filters, dtype=dtype), d.maybe(bias), judged=judged, **attributes)


@generator("MaxPool", "AveragePool", "LpPool")
def pooling(d):
    image, attributes = window(d, d.pick(1, 2, 2, 3), is_pooling=True)
    x, is_max = d.terms((d.size(), d.pick(1, 3, 17), *image), d.dtype()), d.operator == "MaxPool"
    attributes |= {name: d.maybe(0, 1) for name in ("ceil_mode", "count_include_pad", "storage_order")}
    outputs = d.pick("y", "y,i") if is_max and d.opset >= 8 else "y"
    judged = {"magnitude": 2 * (not is_max), "disputed": _is_same(attributes)}
    return d.node(x, p=d.maybe(1, 2, 3), outputs=outputs, judged=judged, **attributes)


@generator("GlobalAveragePool", "GlobalMaxPool")
def global_pooling(d):
    return d.node(d.terms(d.shape(3, 5), d.dtype()))


@generator("LRN")
def lrn(d):
    options = {"alpha": d.maybe(0.5), "beta": d.maybe(0.5, 1.0, 0.3), "bias": d.maybe(2.0)}
    return d.node(d.reals(*d.shape(4, 4), dtype=d.dtype()), size=d.between(1, 5), judged=SINGLE, **options)


COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


@generator("Resize", "Upsample")
def resize(d):
    is_new = d.opset >= 11
    mode = d.pick(None, "nearest", "linear", *["cubic"] * is_new)
    blends = mode in ("linear", "cubic")
    rank = d.pick(2, 4, 4, *[3, 5] * (mode != "cubic"), *[1] * (not blends))
    first = 2 * (rank > 3 and (blends or d.flag(0.8)))
    shape = (*d.shape(first, first, 0.06), *(d.between(1, 14 if rank - first < 3 else 5) for _ in range(first, rank)))
    x = d.terms(shape, d.dtype(among=[F32, np.float16, np.float64] if blends and d.flag(0.9) else None))
    factors = [1, 2, 2, 3, 1.5, 1.1, 10 / 3, 7 / 3, *[0.5, 0.3, 0.6, 1 / 3, 0.75] * (d.operator == "Resize")]
    scales = np.float32([1] * first + [d.pick(*factors) for _ in shape[first:]])
    sizes = np.int64([*shape[:first], *(d.between(1, 2 * n + 4) for n in shape[first:])])
    axes = d.maybe(d.numpy.permutation(np.arange(first, rank)) - rank * d.flag()) if d.has("axes") else None
    scales, sizes = (each if axes is None else each[axes] for each in (scales, sizes))
    options = (
        {"sizes": sizes, "scales": None if d.opset > 11 else np.float32([])}
        if is_new and d.flag()
        else {"scales": scales}
    )
    if "sizes" in options and axes is not None:
        options["keep_aspect_ratio_policy"] = d.maybe("stretch", "not_larger", "not_smaller")
    further = ["half_pixel_symmetric"] * 2 * (d.opset >= 19) + ["tf_half_pixel_for_nn"] * (d.opset == 11)
    options |= {
        "coordinate_transformation_mode": d.pick(None, *COORDINATES, *further)
        if d.flag(0.97)
        else "tf_crop_and_resize",
        "roi": np.float32([]) if d.opset == 11 else None,
        "nearest_mode": d.maybe(*ROUNDINGS),
        "cubic_coeff_a": d.maybe(-0.5),
        "exclude_outside": d.maybe(0, 1) if mode == "cubic" else None,
        "antialias": 1 if blends and d.flag(0.03) else None,
    }
    judged = {"exact": not blends, "magnitude": 4, "single": True, "disputed": True}  # it has its coordinates in f64
    return d.node(x, mode=mode, axes=axes, judged=judged, **options)
