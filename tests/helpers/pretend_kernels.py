"""The operators that the pretend GPU runs: those whose CUDA kernels can be captured, and give the same bits each time.

Before adding one, see that `torch.use_deterministic_algorithms` doesn't list it, and that it makes no host wait.
"""

import torch

_NAMES = """
_adaptive_avg_pool2d _foreach_copy _foreach_lerp _fused_adam _log_softmax _log_softmax_backward_data _safe_softmax
_softmax _softmax_backward_data _to_copy _unsafe_view abs add addcmul addmm all amax amin any arange argmax argmin
baddbmm bernoulli bitwise_and bitwise_not bitwise_or bitwise_xor bmm cat ceil clamp clone constant_pad_nd convolution
convolution_backward copy cos cumsum div dot elu elu_backward empty empty_like empty_strided eq erf exp expm1 fill
flip floor floor_divide full full_like gather ge gelu gelu_backward gt index index_add index_copy index_fill index_put
index_select isinf isnan le leaky_relu leaky_relu_backward lerp linalg_vector_norm linspace log log1p logical_and
logical_not logical_or logsumexp lt masked_fill max max_pool2d_with_indices max_pool2d_with_indices_backward maximum
mean min minimum mish mish_backward mm mul nan_to_num native_batch_norm native_batch_norm_backward native_dropout
native_dropout_backward native_group_norm native_group_norm_backward native_layer_norm native_layer_norm_backward ne
neg new_empty new_empty_strided new_full new_ones new_zeros normal ones ones_like pow rand rand_like randint randn
random reciprocal relu remainder repeat roll round rsqrt rsub scalar_tensor scatter scatter_add scatter_reduce
searchsorted select_backward sgn sigmoid sigmoid_backward sign silu silu_backward sin slice_backward softplus
softplus_backward sort sqrt stack std sub sum tanh tanh_backward threshold_backward tril triu uniform unsafe_split var
where zero zeros zeros_like
"""
ALLOWED = set(_NAMES.split())
READS_ON_THE_HOST = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero"}


def objection(name, args, kwargs):
    """Says why an operator wouldn't repeat with these arguments, if it wouldn't."""
    if name == "cumsum" and args[0].is_floating_point():
        return "adds floats in any order"
    if name in ("index_add", "scatter_add", "index_put") and _adds_thrice(name, args):
        return "adds several floats to one place, in any order"
    if name == "scatter_reduce" and args[4] not in ("amax", "amin"):
        return "reduces in any order"
    return "" if name in ALLOWED | READS_ON_THE_HOST else "is not on the allow-list of pretend_kernels.py"


def _adds_thrice(name, args):
    """The sum of two numbers is the same in either order."""
    target = args[0]
    if not target.is_floating_point() or (name == "index_put" and not (args[3:] and args[3])):
        return False
    *places, values = args[1:3] if name == "index_put" else args[1:4]
    more = [True] if name == "index_put" else []
    return bool((getattr(torch.ops.aten, name)((target != 0).long(), *places, (values != 0).long(), *more) > 2).any())
