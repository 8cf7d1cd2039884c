"""What `--device` means on this machine: a GPU only where it runs torch's kernels and is faster."""

import warnings

import torch

from glueq.glue.errors import BadInputError

_NO_KERNELS = "no kernel image"  # in CUDA's error, for a card that torch was not built for
_INSTRUCTIONS = "see https://pytorch.org/get-started/locally/"
# The CUDA version of torch's build for the GPUs of each compute capability and up.
_CUDA_FOR_CAPABILITY = {(7, 5): "13.0", (5, 0): "12.6"}


def choose_device(name: str, gpu_is_faster: bool = True) -> tuple[torch.device, list[str]]:
    """The device, a GPU's with its index, and a notice if `auto` found a GPU that does not work."""
    cpu = torch.device("cpu")
    if name == "auto" and not (gpu_is_faster and torch.cuda.is_available()):
        return cpu, []
    device = torch.device("cuda" if name == "auto" else name)
    if device.type != "cuda":
        return device, []
    if (device.index or 0) >= (found := torch.cuda.device_count()):
        has_cuda = torch.backends.cuda.is_built()
        raise BadInputError(
            f"--device {name}, but {_finds(found)}; use --device auto"
            + ("" if has_cuda else f", or a CUDA build of torch ({_INSTRUCTIONS})")
        )
    fault = kernel_fault(device)
    if not fault:
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.device("cuda", index), []
    if name == "auto":
        return cpu, [f"running on the CPU, since {_explain(fault, device)}"]
    raise BadInputError(f"--device {name}, but {_explain(fault, device)}")


def smallest_gpu_bytes() -> int:
    """It raises if torch can never use these GPUs. One that is merely full or busy counts."""
    if not torch.cuda.is_available():
        raise BadInputError(_finds(0))
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in devices:
        if _NO_KERNELS in (fault := kernel_fault(device)):
            raise BadInputError(_explain(fault, device))
    return min(torch.cuda.get_device_properties(each).total_memory for each in devices)


def kernel_fault(device: torch.device) -> str:
    """Why one tiny kernel does not run on the GPU, or "" if it does.

    `is_available` is true even of a card that this build of torch has no kernels for.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's own, of many lines, about such a card
            torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return first_line(error)
    return ""


def first_line(error: Exception) -> str:
    """CUDA's errors go on with advice on debugging."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _finds(gpus: int) -> str:
    return f"torch {torch.__version__} finds {gpus or 'no'} CUDA GPU{'s' * (gpus > 1)}"


def _explain(fault: str, device: torch.device) -> str:
    advice = f"; {_build_that_would_do(device)}" if _NO_KERNELS in fault else ""
    return f"torch {torch.__version__} cannot use the GPU: {fault}{advice}"


def _build_that_would_do(device: torch.device) -> str:
    capability = torch.cuda.get_device_capability(device)
    card = "the {} (compute capability {}.{})".format(
        torch.cuda.get_device_name(device), *capability
    )
    cuda = next((each for least, each in _CUDA_FOR_CAPABILITY.items() if capability >= least), None)
    if cuda is None:
        return f"no current build of torch runs on {card}"
    if cuda == torch.version.cuda:
        return f"{card} needs a newer torch ({_INSTRUCTIONS})"
    build = f"{torch.__version__.partition('+')[0]}+cu{cuda.replace('.', '')}"
    return f"{card} needs the build for CUDA {cuda}, torch=={build} ({_INSTRUCTIONS})"
