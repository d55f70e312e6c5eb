"""A bad call of an image operation is explained before anything is written."""

import pytest
from support.arrays import is_untouched, normal, poisoned

import dnnjit as dj

X, W = normal(1, 4, 5, 5), normal(4, 4, 3, 3)

BAD_CALLS = [
    (dj.conv, (X[0, 0], W[0, 0]), {}, "one to three spatial dimensions"),
    (dj.conv, (X, W[0]), {}, r"has 4 dimensions, but w \(4, 3, 3\) has 3"),
    (dj.conv, (X, W[:, :3]), {}, "x has 4 channels, but .* needs 3"),
    (dj.conv, (X, W), {"groups": 3}, "groups=3 does not divide"),
    (dj.conv, (X, W), {"groups": 0}, "groups is 0"),
    (dj.conv, (X, W, normal(3)), {}, r"bias has shape \(3,\)"),
    (dj.conv, (X, W), {"stride": 0}, "stride is 0"),
    (dj.conv, (X, W), {"stride": 1.5}, "stride is 1.5"),
    (dj.conv, (X, W), {"stride": (1, 1, 1)}, "stride has 3 entries"),
    (dj.conv, (X, W), {"dilation": 3}, r"spans \(7, 7\)"),
    (dj.conv, (X, W[:, :, :0]), {}, r"the kernel \(0, 3\)"),
    (dj.conv, (X, W), {"padding": "full"}, "padding is 'full'"),
    (dj.conv, (X, W), {"padding": [(1, 2, 3), 1]}, r"no \(before, after\) pair"),
    (dj.conv, (X, W), {"padding": 1 << 30}, "at most"),
    (dj.conv, (X, W), {"padding": -2}, "does not fit"),
    (dj.conv, (X, W), {"padding": 1}, "out has shape"),
    (dj.conv, (X, W), {"algorithm": "fft"}, "algorithm is 'fft'; use one of auto"),
    (dj.conv, (X, W), {"post_ops": [("depthwise", W)]}, "'depthwise' is written"),
    (dj.deconv, (X, W[:2]), {}, "x has 4 channels, but .* needs 2"),
    (dj.deconv, (X, W), {"padding": 4}, "leave no output"),
    (dj.deconv, (X, W), {"output_padding": -1}, "output_padding is -1"),
    (dj.pool, (X, "median", 3), {}, "algorithm is 'median'; use one of max"),
    (dj.pool, (X, "max", 0), {}, "kernel is 0"),
    (dj.pool, (X, "max", 6), {}, r"the kernel \(6, 6\)"),
    (dj.pool, (X, "max", 3), {"ceil_mode": "yes"}, "ceil_mode is 'yes'"),
    (dj.resample, (X, 3, "cubic"), {}, "algorithm is 'cubic'"),
    (dj.resample, (X, (3, 0)), {}, "size is 0"),
    (dj.resample, (X[:, :, :0], 3), {}, "nothing to sample"),
    (dj.lrn, (X, -1), {}, "size is -1"),
    (dj.lrn, (X[0, 0, 0], 3), {}, r"x has shape \(5,\)"),
]


@pytest.mark.parametrize(("function", "arguments", "options", "message"), BAD_CALLS, ids=[c[-1] for c in BAD_CALLS])
def test_a_bad_call_is_explained_and_writes_nothing(function, arguments, options, message):
    out = poisoned((1, 4, 3, 3))
    with pytest.raises(dj.InvalidArguments, match=f"^{function.__name__}: .*{message}"):
        function(*arguments, **options, out=out)
    assert is_untouched(out)
