"""Inference with constant weights: folded, cast and transformed once instead of in every call."""

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_weights

from convformer.acceleration.apply import apply_acceleration
from convformer.acceleration.layers import FastConv, FastConvBn, FastConvBnRelu
from convformer.ops import winograd
from convformer.ops.matmul import multiply_packed, pack_matrix, should_use_onednn


def freeze_model(model: nn.Module) -> nn.Module:
    """An accelerated eval-mode copy of `model`, for use without gradients.

    The copy shares tensors with `model`, whose weights must not change while the copy is in use.
    """
    frozen = apply_acceleration(_copy_structure(model)).eval()
    with torch.no_grad():
        for module in cast(Iterable[Any], frozen.modules()):
            layer_type = type(module)
            if layer_type is FastConv:
                module.forward = _Convolution(module.weight, module.bias, relu=False)
            elif layer_type in (FastConvBn, FastConvBnRelu) and _is_foldable(module):
                weight, bias = _fold_batch_norm(module.conv, module.bn)
                module.forward = _Convolution(weight, bias, relu=layer_type is FastConvBnRelu)
    return frozen


def _copy_structure(module: nn.Module) -> nn.Module:
    clone = copy.copy(module)
    clone._modules = {
        name: None if child is None else _copy_structure(child)
        for name, child in module._modules.items()
    }
    return clone


def _is_foldable(module: nn.Module) -> bool:
    return type(module.conv) is FastConv and type(module.bn) in (nn.BatchNorm2d, nn.SyncBatchNorm)


def _fold_batch_norm(conv: Any, bn: Any) -> tuple[Tensor, Tensor]:
    return fuse_conv_bn_weights(
        conv.weight, conv.bias, bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
    )


class _Convolution:
    """A size-preserving convolution. Each form of its weight is computed on first use."""

    def __init__(self, weight: Tensor, bias: Tensor | None, relu: bool) -> None:
        self.weight, self.bias, self.relu = weight, bias, relu
        self._casts: dict[torch.dtype, tuple[Tensor, Tensor | None]] = {}

    @cached_property
    def packed_matrix(self) -> Tensor:
        return pack_matrix(self.weight.flatten(1).T)

    @cached_property
    def spectra(self) -> list[Tensor]:
        return [pack_matrix(spectrum) for spectrum in winograd.compute_weight_spectra(self.weight)]

    def __call__(self, x: Tensor) -> Tensor:
        kernel_size = self.weight.shape[2]
        if kernel_size == 1 and should_use_onednn(x, x.numel() * len(self.weight)):
            y = multiply_packed(x.movedim(1, -1), self.packed_matrix, self.bias, self.relu)
            return y.movedim(-1, 1)
        if kernel_size == 3 and winograd.should_use_winograd(x, self.weight):
            y = winograd.apply_winograd_convolution(x, self.weight, self.bias, self.spectra)
        elif kernel_size == 1 and x.is_cuda:  # cuBLAS adds the bias within the product
            weight, bias = self._cast_parameters(x.device.type)
            y = F.linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)
        else:
            y = F.conv2d(x, *self._cast_parameters(x.device.type), padding=kernel_size // 2)
        return y.relu_() if self.relu else y

    def _cast_parameters(self, device_type: str) -> tuple[Tensor, Tensor | None]:
        is_autocast = torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if is_autocast else self.weight.dtype
        if dtype not in self._casts:
            weight = self.weight.to(dtype, memory_format=torch.channels_last)
            self._casts[dtype] = weight, None if self.bias is None else self.bias.to(dtype)
        return self._casts[dtype]
