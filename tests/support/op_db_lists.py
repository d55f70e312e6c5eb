"""Which of `op_db`'s operators run in dnnjit, which of their samples do not, and where eager is no oracle."""


def _names(plain="", functional=""):
    return {*plain.split(), *(f"nn.functional.{name}" for name in functional.split())}


_PLAIN = """
    H T __getitem__ __radd__ __rand__ __rdiv__ __rmatmul__ __rmod__ __rmul__ __ror__ __rpow__ __rsub__ __rxor__
    _native_batch_norm_legit _softmax_backward_data abs add addcdiv addcmul addmm addmm.decomposed addmv all amax
    amin any arange argmax argmin atleast_1d atleast_2d atleast_3d baddbmm bfloat16 bitwise_and bitwise_not
    bitwise_or bitwise_xor bmm bool broadcast_tensors broadcast_to byte cartesian_prod cat ceil char chunk clamp
    clamp_max clamp_min clone column_stack conj conj_physical constant_pad_nd contiguous cos cumsum
    cumulative_trapezoid diff div.floor_rounding div.no_rounding_mode div.trunc_rounding dot double dsplit dstack
    einsum eq erf exp expand expand_as expm1 eye fill flatten flip fliplr flipud float float_power floor
    floor_divide fmod full full_like gather ge gradient gt half hsplit hstack index_add index_copy index_fill
    index_put index_select inner int isfinite isinf isnan isreal kron le lerp linalg.multi_dot linalg.norm
    linalg.norm.subgradients_at_zero linalg.vector_norm linspace linspace.tensor_overload log log10 log1p log2
    log_softmax log_softmax.with_dtype logical_and logical_not logical_or logical_xor logsumexp long lt mH mT
    masked.amax masked.amin masked.argmax masked.argmin masked.cumsum masked.log_softmax masked.logsumexp
    masked.mean masked.norm masked.normalize masked.prod masked.softmax masked.softmin masked.std masked.sum
    masked.var masked_fill matmul max.binary max.reduction_no_dim max.reduction_with_dim
    max_pool2d_with_indices_backward maximum mean meshgrid.list_of_tensors meshgrid.variadic_tensors min.binary
    min.reduction_no_dim min.reduction_with_dim minimum mm movedim mul mv nan_to_num narrow native_batch_norm
    native_dropout_backward native_group_norm native_layer_norm ne neg new_full new_ones new_zeros norm norm.fro
    norm.inf ones ones_like outer permute positive pow prod ravel real reciprocal remainder repeat reshape
    reshape_as resolve_conj resolve_neg roll round rsqrt rsub scalar_tensor scatter scatter_add select
    select_scatter sgn sigmoid sign sin slice slice_scatter softmax softmax.with_dtype special.ndtr split
    split.list_args split_with_sizes sqrt square squeeze squeeze.multiple stack std std.unbiased std_mean
    std_mean.unbiased sub sum sum_to_size t take_along_dim tanh tensordot tile to
    torch.ops.aten._safe_softmax.default transpose trapezoid trapz tril triu true_divide trunc unbind unflatten
    unravel_index unsafe_chunk unsafe_split unsqueeze var var.unbiased var_mean var_mean.unbiased view view_as
    vsplit vstack where xlogy zero_ zeros zeros_like
"""
_FUNCTIONAL = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d batch_norm
    binary_cross_entropy binary_cross_entropy_with_logits celu conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d cosine_embedding_loss cosine_similarity cross_entropy elu embedding gelu glu
    group_norm hardshrink hardsigmoid hardswish hardtanh hinge_embedding_loss huber_loss instance_norm
    interpolate.area interpolate.bicubic interpolate.bilinear interpolate.linear interpolate.nearest
    interpolate.nearest-exact interpolate.trilinear kl_div l1_loss layer_norm leaky_relu linear linear_cross_entropy
    local_response_norm logsigmoid margin_ranking_loss max_pool1d max_pool2d max_pool3d mish mse_loss
    multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss normalize pad.circular
    pad.constant pad.reflect pad.replicate pad.replicate_negative pairwise_distance pixel_shuffle pixel_unshuffle
    poisson_nll_loss prelu relu relu6 rms_norm scaled_dot_product_attention selu silu smooth_l1_loss softmin
    softmin.with_dtype softplus softshrink softsign tanhshrink threshold triplet_margin_loss upsample_bilinear
    upsample_nearest
"""
NATIVE = _names(_PLAIN, _FUNCTIONAL)

# What a sample of those may leave to PyTorch: the operators that we lack, and the reasons why a rule refuses.
LACKING = _names("""
    __rshift__.Tensor _linalg_svd.default bitwise_left_shift.Scalar_Tensor cumprod.default diagonal.default
    diagonal_backward.default embedding_renorm.default linspace.default linspace.out linspace.Scalar_Tensor
    linspace.Tensor_Scalar linspace.Tensor_Tensor logit.default native_batch_norm.default scatter.reduce
    scatter.value_reduce
""")
REFUSALS = (
    "a tensor is torch.int16",
    "an index is a mask",
    "divisor_override is set",
    "eps is -0.5",
    "is out of the range of",
    "its images are integers",
    "its result has gaps or an offset",
    "scale_grad_by_freq is set",
    "the output's size does not divide the image's",
)

# These must give eager's bits, or the exact result's.
EXACT = _names("""
    abs bfloat16 ceil div.floor_rounding div.no_rounding_mode div.trunc_rounding double float floor floor_divide fmod
    half mul neg remainder round to true_divide trunc
""")

# Between 0.0 and -0.0, eager's vector body and its scalar tail choose differently.
EITHER_ZERO = _names("clamp_max clamp_min max.binary maximum min.binary minimum", "relu relu6 softshrink")

# The mean of a row with an infinity is that infinity or NaN, by where Welford's method meets it. An infinite
# scale gives NaN in those of eager's kernels that fold it into the shift.
INFINITY_OR_NAN = _names(
    """
    _native_batch_norm_legit native_batch_norm native_group_norm native_layer_norm std_mean std_mean.unbiased var_mean
    var_mean.unbiased
    """,
    "batch_norm group_norm instance_norm",
)

# Some of eager's kernels multiply an infinity by the zeros of the padding or of a causal mask, and others skip them.
ZERO_TIMES_INFINITY = _names(
    functional="conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention"
)

# At an infinity these give their limit, where eager multiplies it by zero.
LIMITS = _names(functional="gelu hardswish mish silu")

# At a NaN, eager's vector body and its scalar tail give different slopes.
SLOPE_AT_NAN = _names(functional="celu elu hardshrink hardswish hardtanh relu6 selu softshrink")

# Where the quotient overflows, eager's vector body has NaN, and its scalar tail has the remainder.
QUOTIENT_OVERFLOW = _names("__rmod__ fmod remainder")
