"""The operators that a policy knows, by the names that lists and statistics use. Needs no torch."""

import re

from trainer.runtime.errors import UserError, suggest

# Each word is an op. Words after a colon are other functions of torch that count as the same op.
_OPS = """
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d depthwise_conv2d convolution
    conv_tbc linear bilinear matmul:mm,mv,__rmatmul__ bmm addmm addmv addr addbmm baddbmm einsum tensordot
    dot:vdot,vecdot inner outer:ger kron multi_dot:chain_matmul scaled_dot_product_attention
    lstm:lstm_cell gru:gru_cell rnn:rnn_tanh,rnn_relu,rnn_tanh_cell,rnn_relu_cell

    batch_norm instance_norm layer_norm group_norm rms_norm local_response_norm normalize
    weight_norm:_weight_norm

    relu relu6 leaky_relu prelu rrelu elu selu celu gelu glu silu mish hardswish hardsigmoid hardtanh
    hardshrink softshrink tanhshrink softplus softsign threshold sigmoid:expit logsigmoid tanh
    softmax softmin log_softmax gumbel_softmax
    dropout:dropout1d,dropout2d,dropout3d,feature_dropout alpha_dropout:feature_alpha_dropout

    max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices
    avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool1d:adaptive_max_pool1d_with_indices adaptive_max_pool2d:adaptive_max_pool2d_with_indices
    adaptive_max_pool3d:adaptive_max_pool3d_with_indices lp_pool1d lp_pool2d lp_pool3d
    fractional_max_pool2d:fractional_max_pool2d_with_indices
    fractional_max_pool3d:fractional_max_pool3d_with_indices max_unpool1d max_unpool2d max_unpool3d
    interpolate grid_sample:grid_sampler affine_grid pad:constant_pad_nd unfold fold pixel_shuffle
    pixel_unshuffle channel_shuffle embedding:embedding_bag

    add:__add__,__radd__,__iadd__ sub:subtract,rsub,__sub__,__rsub__,__isub__
    mul:multiply,__mul__,__rmul__,__imul__
    div:divide,true_divide,__div__,__truediv__,__rdiv__,__rtruediv__,__idiv__,__itruediv__
    floor_divide:__floordiv__,__rfloordiv__,__ifloordiv__ remainder:__mod__,__rmod__,__imod__ fmod
    pow:__pow__,__rpow__,__ipow__ neg:negative,__neg__ abs:absolute,__abs__ addcmul addcdiv lerp
    clamp:clip,clamp_min,clamp_max maximum:fmax minimum:fmin sign:sgn copysign floor ceil round trunc:fix
    frac heaviside hypot ldexp nan_to_num reciprocal sqrt rsqrt square exp exp2 expm1 log log2 log10 log1p
    logit logaddexp:logaddexp2 xlogy:xlog1py entr erf erfc erfinv ndtr ndtri lgamma:gammaln digamma i0 sin
    cos tan sinc sinh cosh asin:arcsin acos:arccos atan:arctan atan2:arctan2 asinh:arcsinh acosh:arccosh
    atanh:arctanh deg2rad rad2deg
    eq:__eq__ ne:not_equal,__ne__ lt:less,__lt__ le:less_equal,__le__ gt:greater,__gt__
    ge:greater_equal,__ge__ isclose allclose

    sum:nansum mean:nanmean prod max:amax min:amin aminmax argmax argmin median:nanmedian
    quantile:nanquantile var:var_mean std:std_mean logsumexp cumsum cumprod cummax cummin logcumsumexp
    norm:vector_norm frobenius_norm:matrix_norm renorm dist cdist pdist pairwise_distance cosine_similarity
    sort:argsort,msort topk kthvalue trace diff cross cov corrcoef

    cat:concat,concatenate,hstack,vstack,dstack,column_stack,row_stack stack block_diag cartesian_prod
    where masked_fill masked_scatter masked_select gather:take,take_along_dim index_select index_add
    index_copy index_fill index_put:put index_reduce scatter scatter_add scatter_reduce
    slice_scatter:select_scatter,diagonal_scatter repeat:tile repeat_interleave roll flip:fliplr,flipud
    rot90 tril triu diag:diag_embed,diagflat

    cross_entropy binary_cross_entropy binary_cross_entropy_with_logits nll_loss kl_div mse_loss l1_loss
    huber_loss:smooth_l1_loss triplet_margin_loss:triplet_margin_with_distance_loss ctc_loss
    cosine_embedding_loss gaussian_nll_loss hinge_embedding_loss margin_ranking_loss multi_margin_loss
    multilabel_margin_loss multilabel_soft_margin_loss poisson_nll_loss soft_margin_loss

    fft:ifft,fft2,ifft2,fftn,ifftn,rfft,irfft,rfft2,irfft2,rfftn,irfftn,hfft,ihfft,stft complex:polar
    inv:inverse,pinv,pinverse det:logdet,slogdet svd:svdvals eig:eigh,eigvals,eigvalsh qr cholesky
    solve:lstsq,solve_triangular,cholesky_solve matrix_exp matrix_power

    deform_conv2d custom_op
"""

OP_OF_FUNCTION = {name: entry.partition(":")[0] for entry in _OPS.split() for name in re.split("[:,]", entry)}
OPS = frozenset(OP_OF_FUNCTION.values())

CONVOLUTIONS = frozenset(op for op in OPS if "conv" in op) - {"deform_conv2d"}
PRODUCTS = frozenset("linear matmul bmm addmm addbmm baddbmm einsum scaled_dot_product_attention".split())

WHITE = CONVOLUTIONS | PRODUCTS | {"max_pool2d_with_indices"}
BLACK_AT_O2 = frozenset({"interpolate", "embedding", "scatter"})
BLACK_AT_O1 = BLACK_AT_O2 | frozenset(
    """acos asin atanh binary_cross_entropy_with_logits cosh cross_entropy cumprod cumsum dist erfinv exp
    expm1 frobenius_norm group_norm huber_loss layer_norm log log10 log2 log_softmax mean nll_loss pow prod
    reciprocal renorm rsqrt sinh softmax softmin softplus square sum tan tanhshrink
    triplet_margin_loss""".split()
)

_INTERPOLATIONS = ("nearest", "linear", "bilinear", "bicubic", "trilinear")
_PADDLE_NAMES = {
    "matmul_v2": "matmul",
    "linear_v2": "linear",
    "fused_gemm_epilogue": "linear",
    "flash_attn": "scaled_dot_product_attention",
    "fused_attention": "scaled_dot_product_attention",
    "conv2d_transpose": "conv_transpose2d",
    "conv3d_transpose": "conv_transpose3d",
    "max_pool2d_with_index": "max_pool2d_with_indices",
    "pool2d": "max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d",
    "sync_batch_norm": "batch_norm",
    "lookup_table": "embedding",
    "lookup_table_v2": "embedding",
    "softmax_with_cross_entropy": "cross_entropy",
    "cross_entropy_with_softmax": "cross_entropy",
    "c_softmax_with_cross_entropy": "cross_entropy",
    "cross_entropy2": "cross_entropy",
    "sigmoid_cross_entropy_with_logits": "binary_cross_entropy_with_logits",
    "bce_loss": "binary_cross_entropy",
    "hard_swish": "hardswish",
    "hard_sigmoid": "hardsigmoid",
    "swish": "silu",
    "tanh_shrink": "tanhshrink",
    "p_norm": "norm",
    "pnorm": "norm",
    "scale": "mul",
    "greater_than": "gt",
    "less_than": "lt",
    "elementwise_max": "maximum",
    "elementwise_min": "minimum",
    **{f"elementwise_{op}": op for op in ("add", "sub", "mul", "div", "pow")},
    **{f"reduce_{op}": op for op in ("sum", "mean", "prod", "max", "min")},
    **{f"{mode}_interp{suffix}": "interpolate" for mode in _INTERPOLATIONS for suffix in ("", "_v2")},
}

_VIEWS = frozenset(
    """view reshape reshape2 flatten flatten_contiguous_range transpose transpose2 permute squeeze unsqueeze
    expand split chunk slice contiguous clone cast""".split()
)


def resolve(name: str, key: str) -> frozenset[str]:
    """The ops that an entry of a custom list stands for."""
    if name in OP_OF_FUNCTION:
        return frozenset({OP_OF_FUNCTION[name]})
    if name in _PADDLE_NAMES:
        return frozenset(_PADDLE_NAMES[name].split())
    if name in _VIEWS:
        raise UserError(f"{key}: {name!r} only views or copies a tensor, so it is never cast. Remove it.")
    known = [word for word in (*OP_OF_FUNCTION, *_PADDLE_NAMES) if not word.startswith("_")]
    raise UserError(f"{key}: unknown op {name!r}.{suggest(name.lower(), known)}")
