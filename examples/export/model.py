"""A small classifier to export. main.c says how to build and run it."""

import numpy as np

import dnnjit as dj

random = np.random.default_rng(0)
hidden, last = (dj.pack(random.standard_normal(shape, np.float32) / 8) for shape in ((64, 256), (256, 10)))
bias = random.standard_normal(256, np.float32)


def classify(x):
    return dj.softmax(dj.matmul(dj.matmul(x, hidden, bias, post_ops=["gelu_erf"]), last))
