"""Which dtype arithmetic is done in."""

import torch
from torch import Tensor

CPU = torch.device("cpu")
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half types compute in float32, and round once."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def float64_device(device: torch.device) -> torch.device:
    """Where float64 values meant for `device` can live."""
    return device if has_float64(device) else CPU


def to_float64(x: Tensor, device: torch.device) -> Tensor:
    """On `float64_device(device)`. It moves first, since its own device may lack float64."""
    return x.to(float64_device(device)).double()


def widest_float(x: Tensor) -> Tensor:
    """In the widest dtype that its device has."""
    return x.double() if has_float64(x.device) else x.float()
