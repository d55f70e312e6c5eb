"""Backward operations and their `vjp` rules, in one module for each family."""

# Each family's names. One that is also a forward operation's has that operation's rule in the same module.
FAMILIES: dict[str, tuple[str, ...]] = {
    "elementwise": ("eltwise", "binary", "select", "prelu", "dropout", "post_ops"),
    "products": ("matmul", "grouped_matmul", "gemm", "inner_product"),
    "normalization": ("softmax", "log_softmax", "layer_norm", "rms_norm", "batch_norm", "group_norm"),
    "movement": ("reorder", "concat", "sum", "shuffle", "reduce"),
    "tensors": ("cast", "cumsum", "pad", "safe_softmax"),
    "images": ("conv", "deconv", "pool", "resample", "lrn"),
    "recurrent": ("rnn",),
    "attention": ("attention", "gated_mlp", "gather"),
}
MODULES = {name: f"{__name__}.{family}" for family, names in FAMILIES.items() for name in names}
