"""Which operators run in which dtype in a 16-bit program. The tables follow `torch.autocast`'s."""

import torch

from shardwright.ir import aten

HALF = frozenset({torch.bfloat16, torch.float16})


def _kinds(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRODUCTS = _kinds("""
    linear bilinear matmul mm bmm mv addmm addmv addr addbmm baddbmm einsum tensordot chain_matmul
    linalg_matmul linalg_multi_dot linalg_vecdot scaled_dot_product_attention prelu
    conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
""")
"""They run in 16 bits, unless every operand is fp32."""

RANGE_HUNGRY = _kinds("""
    pow exp exp2 expm1 log log2 log10 log1p reciprocal rsqrt sinh cosh tan acos asin erfinv softplus
    sum prod cumsum cumprod logsumexp logcumsumexp log_softmax var std var_mean std_mean
    norm linalg_norm linalg_vector_norm frobenius_norm renorm dist cosine_similarity
    cross_entropy_loss nll_loss nll_loss_nd mse_loss l1_loss smooth_l1_loss huber_loss kl_div
    binary_cross_entropy_with_logits
""")
"""Their results overflow 16 bits or lose too much there, so they are kept in fp32."""

_FP32_ONLY = _kinds("""
    complex polar view_as_complex stft cdist pdist quantile nanquantile trace inverse pinverse
    cholesky cholesky_solve cholesky_inverse triangular_solve det logdet slogdet svd qr matrix_exp
    avg_pool3d adaptive_avg_pool3d adaptive_max_pool3d grid_sampler
""")


def needs_fp32(kind: str) -> bool:
    """Whether some device has no 16-bit kernel for an operator."""
    in_family = kind.startswith(("fft_", "linalg_")) and kind not in PRODUCTS | RANGE_HUNGRY
    return in_family or kind in _FP32_ONLY


def promotes(kind: str) -> bool:
    """Whether an ATen operator takes operands of several dtypes, and computes in the widest."""
    return aten.is_pointwise(kind) and kind not in ("lerp", "heaviside", "isclose")


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which statistics and sums of such values are kept."""
    return torch.float32 if dtype in HALF else dtype
