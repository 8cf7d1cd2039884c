"""Pretend GPUs. Their tensors hold real numbers on the CPU, but follow CUDA's rules on mixing.

A tensor is on one if its storage has a `gpu`, the index; so views and parameters are on it too.
"""

import contextlib
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from simulated_gpu.recording import tensors_in
from simulated_gpu.streams import Streams

TOTAL_BYTES = 2**33

_MOVES = {Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as}
_READS = {Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__}
_MAY_MIX = {Tensor.copy_, Tensor.data.__set__, torch._has_compatible_shallow_copy_type}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}
_USES_TF32 = {torch.conv2d, torch.nn.functional.linear, Tensor.backward, torch.autograd.grad}


def _gpu_of(tensor):
    return getattr(tensor.untyped_storage(), "gpu", None)


def _placed(result, gpu):
    for tensor in tensors_in(result) if gpu is not None else ():
        tensor.untyped_storage().gpu = gpu
    return result


def _lists(index):
    """Whether an index has a list or an array, which torch copies to the GPU."""
    axes = index if isinstance(index, tuple) else [index]
    return any(isinstance(each, list | np.ndarray) for each in axes)


def switches():
    """torch's global ones, as a kernel would find them now."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return (
        ("tf32", "tf32" in (cudnn.conv.fp32_precision, matmul.fp32_precision)),
        ("deterministic", cudnn.deterministic and not cudnn.benchmark),
    )


class PretendGpus(TorchFunctionMode):
    """Two of them. Tests may change the attributes, which describe both."""

    def __init__(self):
        super().__init__()
        self.name, self.capability = "Pretend GPU", (9, 0)
        self.free_bytes = self.largest_allocation_bytes = TOTAL_BYTES
        self.fault = ""  # the error of every kernel
        self.switches_seen = set()  # by convolutions, products and backward passes
        self.streams = Streams()

    @contextlib.contextmanager
    def installed(self, monkeypatch):
        real_autocast = torch.autocast
        replacements = self.streams.replacements() | {
            "is_available": lambda: True,
            "_lazy_init": lambda: None,
            "device_count": lambda: 2,
            "get_device_name": lambda device: self.name,
            "get_device_capability": lambda device: self.capability,
            "get_device_properties": lambda device: SimpleNamespace(total_memory=TOTAL_BYTES),
            "mem_get_info": lambda device: (self.free_bytes, TOTAL_BYTES),
            "empty_cache": lambda: None,
            # Their random numbers come from the CPU's generator.
            "default_generators": [torch.Generator(), torch.Generator()],
            "get_rng_state": lambda device: None,
            "set_rng_state": lambda state, device: None,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        clear = self.streams.workspaces.clear
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", clear, raising=False)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch, "autocast", lambda _, *a, **k: real_autocast("cpu", *a, **k))
        with self:
            yield self

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        tensors = tensors_in(*arguments, *keywords.values())
        gpus = [_gpu_of(each) for each in tensors]
        gpu = next((each for each in gpus if each is not None), None)

        if function is Tensor.pin_memory:
            return arguments[0].clone()
        keywords.pop("pin_memory", None)
        if function in _MOVES:
            return self._move(function, *arguments, **keywords)
        if keywords.get("device") is not None:
            return self._make(function, arguments, keywords, gpu)
        if gpu is None:
            with self.streams.on_host():
                return function(*arguments, **keywords)

        if function == Tensor.device.__get__:
            return torch.device("cuda", gpu)
        if function in (Tensor.is_cuda.__get__, Tensor.is_cpu.__get__):
            return not function(*arguments)
        if function in _READS:
            return self._read(function, gpu, *arguments, **keywords)
        uploads = function is Tensor.new_tensor or (function in _INDEXING and _lists(arguments[1]))
        self._launch(gpu, involves_host=None in gpus or uploads)
        if function in _MAY_MIX:
            return function(*arguments, **keywords)
        self._check_on_one_device(function, tensors, gpus, gpu)
        if function in _USES_TF32:
            self.switches_seen.add(switches())
        return _placed(function(*arguments, **keywords), gpu)

    def _check_on_one_device(self, function, tensors, gpus, gpu):
        for position, (tensor, own) in enumerate(zip(tensors, gpus, strict=True)):
            is_index = function in _INDEXING and position > 0
            if own != gpu and not (own is None and (is_index or tensor.ndim == 0)):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {function.__name__} found "
                    f"cuda:{gpu} and {'cpu' if own is None else f'cuda:{own}'}"
                )

    def _launch(self, gpu, involves_host):
        if self.fault:
            raise torch.AcceleratorError(f"CUDA error: {self.fault}\nFor debugging, consider...")
        if (recording := self.streams.recording_on(gpu)) and involves_host:
            recording.refuse()

    def _index(self, device):
        if isinstance(device, Tensor):
            return _gpu_of(device)
        return self.streams.index(device) if torch.device(device).type == "cuda" else None

    def _make(self, function, arguments, keywords, source):
        gpu = self._index(keywords["device"])
        if gpu is None:
            with self.streams.on_host():
                return function(*arguments, **keywords)
        is_upload = function in (torch.tensor, torch.as_tensor) and source is None
        self._launch(gpu, involves_host=is_upload)
        result = function(*arguments, **keywords | {"device": "cpu"})
        if result.nbytes > self.largest_allocation_bytes:
            raise torch.OutOfMemoryError("CUDA out of memory")
        is_shared = is_upload and function is torch.as_tensor  # with the host's array
        return _placed(result.clone() if is_shared else result, gpu)

    def _move(self, function, tensor, *arguments, **keywords):
        source = target = _gpu_of(tensor)
        dtype, layout = None, keywords.get("memory_format")
        if function is Tensor.cpu:
            target = None
        elif function is Tensor.cuda:
            target = self.streams.index(*arguments)
        elif arguments and isinstance(arguments[0], Tensor):
            target, dtype = _gpu_of(arguments[0]), arguments[0].dtype
        else:
            device, dtype, _, layout = torch._C._nn._parse_to(*arguments, **keywords)
            target = source if device is None else self._index(device)
        for gpu in {source, target} - {None}:
            self._launch(gpu, involves_host=source != target)
        layout = layout or torch.preserve_format
        moved = tensor.to(dtype or tensor.dtype, copy=source != target, memory_format=layout)
        return _placed(moved, target)

    def _read(self, function, gpu, tensor, *arguments, **keywords):
        self._launch(gpu, involves_host=True)
        if function in (Tensor.numpy, Tensor.__array__) and not keywords.get("force"):
            raise TypeError(f"can't convert cuda:{gpu} device type tensor to numpy")
        return function(tensor.clone(), *arguments, **keywords)
