"""The rule of each operation, by the name that torch gives it. An operation that works in place has that of its twin.

What torch writes in Python, such as `F.normalize` and `F.multi_head_attention_forward`, is followed into its parts.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from headwise_torch._relevance import layers, rules
from headwise_torch._relevance.lineage import Lineage
from headwise_torch._relevance.rules import Rule, written_out

_LINEAR_NAMES: dict[Rule, str] = {
    rules.layout: """
        __getitem__ view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze expand expand_as
        broadcast_to transpose t T mT H mH adjoint swapaxes swapdims permute movedim moveaxis narrow narrow_copy select
        split split_with_sizes tensor_split hsplit vsplit dsplit chunk unsafe_chunk unsafe_split unbind as_strided
        unfold repeat repeat_interleave tile roll flip fliplr flipud rot90 diagonal diag diag_embed tril triu gather
        index_select take take_along_dim masked_select pixel_shuffle pixel_unshuffle channel_shuffle pad constant_pad_nd
        view_as_real view_as_complex real imag conj atleast_1d atleast_2d atleast_3d im2col
    """,
    rules.cast: """
        to type type_as float double half bfloat16 cfloat cdouble cpu cuda xpu contiguous clone as_tensor pin_memory
        neg negative positive dropout feature_dropout alpha_dropout feature_alpha_dropout nan_to_num resolve_conj
    """,
    rules.linear: """
        __setitem__ cat concat concatenate stack hstack vstack dstack column_stack broadcast_tensors block_diag complex
        index_put index_add index_copy index_fill index_reduce scatter scatter_add scatter_reduce masked_scatter put
        slice_scatter select_scatter diagonal_scatter cumsum diff trace topk sort msort kthvalue median cummax cummin
        embedding col2im nll_loss nll_loss_nd sum_to_size
        avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
        max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices
        adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d max_unpool2d max_unpool3d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
        upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
        fft_fft fft_ifft fft_rfft fft_irfft fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2 fft_fftn fft_ifftn fft_rfftn
        fft_irfftn fft_fftshift fft_ifftshift stft istft
    """,
    rules.reduction: "sum nansum mean nanmean amax amin",
    rules.selection: "where masked_fill",
    rules.subtract: "sub subtract rsub",
    rules.copy: "copy",
}
_OTHER_NAMES: dict[Rule, str] = {
    rules.add: "add",
    rules.multiply: "mul multiply",
    rules.divide: "div divide true_divide",
    rules.power: "pow",
    rules.slope: """
        gelu silu mish hardswish elu selu celu tanh erf expm1 log1p sin sinh asinh atan square softshrink hardshrink
        round trunc
    """,
    rules.piecewise_linear: "relu leaky_relu prelu abs absolute",
    rules.clamp: "clamp clip clamp_min clamp_max hardtanh relu6 threshold maximum minimum",
    rules.extreme: "max min",
    rules.held: """
        sigmoid hardsigmoid log_sigmoid softplus exp exp2 log log2 log10 logaddexp cos cosh erfc sqrt rsqrt reciprocal
        sign sgn norm frobenius_norm linalg_norm linalg_vector_norm linalg_matrix_norm var std
    """,
    rules.detach: "detach data tensor new_tensor",
    rules.overwrite: "zero fill normal uniform",
    rules.linear_in_first: "grid_sampler",
    layers.product: "bmm mv dot inner outer ger einsum tensordot linalg_vecdot kron _grouped_mm",
    layers.matmul: "matmul mm linalg_matmul",
    layers.add_matmul: "addmm baddbmm addbmm",
    layers.layer: "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution",
    layers.quantized_matmul: "bitsandbytes::gemm_4bit bitsandbytes::gemv_4bit",
    layers.layer_norm: "layer_norm rms_norm",
    layers.group_norm: "group_norm",
    layers.batch_norm: "batch_norm instance_norm",
    layers.softmax: "softmax",
    layers.log_softmax: "log_softmax logsumexp cross_entropy_loss",
    layers.fused_attention: "scaled_dot_product_attention",
    written_out(layers.gated_linear_unit): "glu",
    written_out(layers.cosine_similarity): "cosine_similarity",
    written_out(lambda input, end, weight: input * (1 - weight) + end * weight): "lerp",
    written_out(lambda input, tensor1, tensor2, value=1: input + value * (tensor1 * tensor2)): "addcmul",
    written_out(lambda input, tensor1, tensor2, value=1: input + value * (tensor1 / tensor2)): "addcdiv",
}
_RULES = {name: rule for rule, names in (_LINEAR_NAMES | _OTHER_NAMES).items() for name in names.split()}
_ALIASES = {"__radd__": "add", "__rmul__": "mul", "__iadd__": "add_", "__isub__": "sub_", "__imul__": "mul_"}
_ALIASES |= {"__idiv__": "div_", "__itruediv__": "div_", "__truediv__": "div", "__matmul__": "matmul"}
_ALIASES |= {"special_expit": "sigmoid", "special_erf": "erf", "special_softmax": "softmax"}

# These read no value, or read it out of torch. They get the caller's own tensors.
_INSPECTING = """
    size dim ndimension numel nelement stride storage_offset element_size is_contiguous is_floating_point is_complex
    is_inference get_device _is_view __len__ __hash__ __repr__ __format__ __deepcopy__ __reduce_ex__ requires_grad_
    register_hook register_post_accumulate_grad_hook retain_grad record_stream _has_compatible_shallow_copy_type
    _parse_to
"""
_EXPORTING = "data_ptr untyped_storage storage numpy __array__ __dlpack__ __cuda_array_interface__"
_VALUE_ATTRIBUTES = ("T", "mT", "H", "mH", "real", "imag", "data")


class Entry(NamedTuple):
    name: str
    rule: Rule = rules.unsupported
    in_place: bool = False
    inspects: bool = False
    exports: bool = False  # the values go where torch does not see what is done with them
    makes_constant: bool = False
    differentiates: bool = False
    describe: Callable[[Lineage], Lineage] | None = None  # the whole rule, where only the first operand matters


@cache
def look_up(func: Callable[..., Any]) -> Entry:
    name = getattr(func, "__name__", repr(func))
    if func in (torch.autograd.backward, torch.autograd.grad, torch.Tensor.backward):
        return Entry(name, differentiates=True)
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = func.__self__  # type: ignore[attr-defined]
        attribute = getattr(descriptor, "fget", descriptor).__name__
        if name != "__get__" or attribute not in _VALUE_ATTRIBUTES:
            return Entry(attribute, inspects=True, exports=attribute in _EXPORTING.split())
        name = attribute
    elif isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        name = "::".join(str(func).split(".")[:2]).removeprefix("aten::")
    name = _ALIASES.get(name, name)
    if name in (_INSPECTING + _EXPORTING).split():
        return Entry(name, inspects=True, exports=name in _EXPORTING.split())
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    name = name.removesuffix("_") if in_place and name != "__setitem__" else name
    makes_constant = name.endswith("_like") or (name.startswith("new") and name != "new_tensor")
    rule = _RULES.get(name, rules.unsupported)
    describe = rule.describe if isinstance(rule, rules.Unary) and not (in_place or inspect.isfunction(func)) else None
    return Entry(name, rule, in_place, makes_constant=makes_constant, describe=describe)


def is_linear(rule: Rule) -> bool:
    return rule in _LINEAR_NAMES or rule in (rules.add, layers.layer, layers.matmul, layers.quantized_matmul)


def is_product(rule: Rule) -> bool:
    return rule in (rules.multiply, rules.divide, layers.product, layers.layer, layers.matmul, layers.quantized_matmul)
