"""The operators that a tape may replay.

Each one's results follow from its arguments and torch's random state, and it writes to nothing else.
RReLU and batch normalization, which do, are what the list keeps out.
"""

from typing import Any

import torch

# A name stands for the operator, its in-place form and its backward pass.
_NAMES = """
    empty empty_like new_empty ones ones_like new_ones zeros zeros_like new_zeros full full_like new_full
    scalar_tensor arange linspace eye fill zero copy _to_copy clone detach lift_fresh
    _unsafe_view unsafe_split squeeze unsqueeze t transpose slice select cat stack repeat flip roll
    constant_pad_nd tril triu masked_fill gather scatter scatter_add index index_put index_select index_add embedding
    embedding_dense sum mean var std var_mean std_mean amax amin max min argmax argmin all any cumsum logsumexp
    linalg_vector_norm sort topk searchsorted bucketize
    mm bmm addmm baddbmm mv dot convolution max_pool2d_with_indices avg_pool2d mkldnn_rnn_layer
    native_layer_norm _softmax _log_softmax _scaled_dot_product_flash_attention_for_cpu
    relu threshold leaky_relu elu gelu mish silu softplus hardtanh log_sigmoid floor_divide
    mse_loss huber_loss smooth_l1_loss nll_loss binary_cross_entropy_with_logits
    rand rand_like randn randn_like randint randint_like randperm normal uniform bernoulli exponential multinomial
    _cudnn_rnn _thnn_fused_lstm_cell _thnn_fused_gru_cell _scaled_dot_product_efficient_attention
"""
_SUFFIXES = ("", "_", "_forward", "_backward", "_backward_data")
_REPLAYABLE = frozenset(name + suffix for name in _NAMES.split() for suffix in _SUFFIXES)


def is_replayable(operator: Any) -> bool:
    """Torch's own views and elementwise functions are, and those named above."""
    if operator.namespace != "aten":
        return False
    return operator.is_view or torch.Tag.pointwise in operator.tags or operator.overloadpacket.__name__ in _REPLAYABLE
