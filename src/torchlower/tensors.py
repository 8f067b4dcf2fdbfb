"""Between PyTorch's tensors and types and the IR's, with no copy."""

import numpy as np
import torch

from torchlower.errors import UnsupportedError
from torchlower.ir import DType
from torchlower.ir.types import integer_type

CPU = torch.device("cpu")
TORCH_DTYPES = {dtype: getattr(torch, dtype.value) for dtype in DType}
_IR_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_NOT_IN_NUMPY = {dtype for dtype in DType if dtype in (DType.BF16, DType.F4X2) or (dtype.is_float and dtype.bits == 8)}


def ir_dtype(dtype: torch.dtype) -> DType:
    if dtype not in _IR_DTYPES:
        raise UnsupportedError(f"the element type {dtype} is not supported")
    return _IR_DTYPES[dtype]


def to_array(tensor: torch.Tensor) -> np.ndarray:
    dtype = ir_dtype(tensor.dtype)
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if dtype in _NOT_IN_NUMPY:
        return tensor.view(TORCH_DTYPES[integer_type(dtype.bits)]).numpy().view(dtype.numpy)
    return tensor.numpy()


def borrowed_array(tensor: torch.Tensor) -> np.ndarray:
    """`Tensor.numpy` would forbid the owner ever to resize its memory."""
    dtype = ir_dtype(tensor.dtype)
    return np.from_dlpack(tensor.view(TORCH_DTYPES[integer_type(dtype.bits)])).view(dtype.numpy)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """Copies only an array that is read-only or not contiguous."""
    array = np.require(array, requirements=["C", "W"])
    dtype = DType.of(array)
    if dtype in _NOT_IN_NUMPY:
        return torch.from_numpy(array.view(integer_type(dtype.bits).numpy)).view(TORCH_DTYPES[dtype])
    return torch.from_numpy(array)


def lacks_values(tensor: torch.Tensor) -> bool:
    """Whether it is on the meta device, fake, or sharded over several processes."""
    return bool(tensor.is_meta or hasattr(tensor, "fake_mode") or getattr(tensor, "is_sharded", False))


def home_device(tensor: torch.Tensor) -> torch.device:
    """A tensor on the meta device stands for one on the CPU."""
    return CPU if tensor.is_meta else tensor.device


def is_borrowed_parameter(tensor: torch.Tensor) -> bool:
    """Whether this is a parameter in memory that PyTorch did not allocate, such as a mapped checkpoint."""
    storage = tensor.untyped_storage()
    return isinstance(tensor, torch.nn.Parameter) and not storage.resizable() and not storage.is_shared()


def with_plain_bools(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch takes any byte but 0 for true, and Pillow writes 255. Engines expect 1."""
    is_mask = tensor.dtype is torch.bool and not lacks_values(tensor)
    return tensor.view(torch.uint8).bool() if is_mask else tensor
