"""Where and how a network runs: its device, precision, kernels and threads."""

import contextlib
import ctypes
import dataclasses
import platform
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import torch

from glueq.agent.backends.distributed import torchrun
from glueq.agent.config import ComputeSettings
from glueq.agent.kernels.library import TORCH, choose_kernels
from glueq.agent.openmp import without_spinning
from glueq.agent.resources import allowed_threads, usable_cores
from glueq.common.errors import BadInputError
from glueq.common.notices import logger
from glueq.storage.architecture import LARGE_NETWORK_MULTIPLICATIONS, Architecture

_NO_KERNELS = "no kernel image"  # in CUDA's error, for a card that torch was not built for
_INSTRUCTIONS = "see https://pytorch.org/get-started/locally/"
# The CUDA version of torch's build for the GPUs of each compute capability and up.
_CUDA_FOR_CAPABILITY = {(7, 5): "13.0", (5, 0): "12.6"}


def choose_device(name: str, gpu_is_faster: bool = True) -> torch.device:
    """The device; a GPU's has its index."""
    cpu = torch.device("cpu")
    if name == "auto" and not (gpu_is_faster and torch.cuda.is_available()):
        return cpu
    device = torch.device("cuda" if name == "auto" else name)
    if device.type != "cuda":
        return device
    if (device.index or 0) >= (found := torch.cuda.device_count()):
        has_cuda = torch.backends.cuda.is_built()
        raise BadInputError(
            f"--device {name}, but {_finds(found)}; use --device auto"
            + ("" if has_cuda else f", or a CUDA build of torch ({_INSTRUCTIONS})")
        )
    fault = kernel_fault(device)
    if not fault:
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.device("cuda", index)
    if name == "auto":
        logger.warning(f"running on the CPU, since {_explain(fault, device)}")
        return cpu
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


@contextlib.contextmanager
def exact_gpu(device: torch.device, cudnn_deterministic: bool) -> Iterator[None]:
    """Make this GPU the current one, with TF32 off. The caller's switches are put back after.

    TF32 keeps 10 bits of fp32's 23, and torch's convolutions use it by default. Every card that
    has it also has bf16, which is what `--precision auto` takes for speed.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    operations = cudnn.conv, cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul
    with torch.cuda.device(device), contextlib.ExitStack() as restore:
        for name in ("deterministic", "benchmark"):
            restore.callback(setattr, cudnn, name, getattr(cudnn, name))
        cudnn.deterministic, cudnn.benchmark = cudnn_deterministic, not cudnn_deterministic
        for each in operations:
            restore.callback(setattr, each, "fp32_precision", each.fp32_precision)
        # Reading one of torch's older switches raises once it disagrees with `fp32_precision`.
        # So those that can still be read are kept in step, for users' code that reads them.
        with contextlib.suppress(RuntimeError):
            restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        with contextlib.suppress(RuntimeError):
            before = torch.get_float32_matmul_precision()
            restore.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
        # torch leaves attention's fused path while a user's part is watched, and rounds otherwise.
        restore.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
        backends.mha.set_fastpath_enabled(False)
        for each in operations:
            each.fp32_precision = "ieee"
        yield


_MOST_USEFUL_THREADS = 8  # a batch of 32 has no work for more


@dataclasses.dataclass(frozen=True)
class Compute:
    """Where and how a network runs."""

    device: torch.device
    precision: str = "fp32"
    threads: int = 1  # of each learner
    cudnn_deterministic: bool = True
    kernels: str = TORCH  # or the CPU kernels' instruction set, which serves only fp32
    torch_threads: int = 1  # where the CPU kernels do the work, more would only compete
    queues_updates: bool = False
    cuda_graphs: bool = False
    learners: int = 1

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def has_kernels(self) -> bool:
        return self.kernels != TORCH and self.precision == "fp32"

    def in_fp32(self) -> "Compute":
        return dataclasses.replace(self, precision="fp32")

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def exact(self) -> contextlib.AbstractContextManager[None]:
        """The part of `applied` for each call that a user's own loop makes."""
        if self.device.type == "cuda":
            return exact_gpu(self.device, self.cudnn_deterministic)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Torch's settings are global, and an in-process agent shares them with its user."""
        threads_before = torch.get_num_threads()
        _keep_freed_memory()
        torch.set_num_threads(self.torch_threads)
        try:
            has_team = self.torch_threads > 1
            with self.exact(), without_spinning() if has_team else contextlib.nullcontext():
                yield
        finally:
            torch.set_num_threads(threads_before)

    def facts(self) -> dict[str, str | int]:
        """All that decides whether two runs with one seed agree bit for bit."""
        on_gpu = self.device.type == "cuda"
        facts: dict[str, str | int] = {
            "device": str(self.device).removesuffix(":0"),
            "processor": torch.cuda.get_device_name(self.device) if on_gpu else _processor_name(),
            "precision": self.precision,
            "kernels": self.kernels if self.has_kernels else TORCH,
            "threads": self.threads * self.learners,
            "learners": self.learners,
            "updates": "queued" if self.queues_updates else "direct",
            "torch": str(torch.__version__),
        }
        if on_gpu:
            facts["cudnn_deterministic"] = str(self.cudnn_deterministic).lower()
        return facts


def keeping_floats(
    settings: ComputeSettings, architecture: Architecture, earlier: Mapping[str, str | int]
) -> ComputeSettings:
    """For a new run, `auto` is fp32 if bf16 would round floats that nothing has centred."""
    reads_raw_floats = any(
        not branch.normalised and (branch.dtype or (branch.kind, branch.divisor) == ("vector", 1))
        for branch in architecture.branches
    )
    if reads_raw_floats and settings.precision == "auto" and not earlier:
        return msgspec.structs.replace(settings, precision="fp32")
    return settings


def choose_compute(
    settings: ComputeSettings,
    multiplications: int,
    earlier: Mapping[str, str | int],
    covered_multiplications: int = 0,
) -> Compute:
    """Resolve each `auto`, as in the `earlier` part of the run where possible.

    `multiplications` is the work of one forward pass, of which the CPU kernels cover a part.
    """
    learners, cores = settings.learners, usable_cores()
    torchrun.check_learners(learners)
    is_large = multiplications >= LARGE_NETWORK_MULTIPLICATIONS
    was_on_gpu = str(earlier.get("device")).startswith("cuda")
    device = choose_device(settings.device, gpu_is_faster=is_large or was_on_gpu)

    on_gpu = device.type == "cuda"
    threads = settings.threads
    if not threads:
        # Beyond two cores, one is left to the emulator.
        spare = cores if cores <= 2 else cores - 1
        threads = min(spare, _MOST_USEFUL_THREADS * learners) if is_large and not on_gpu else 1
        if earlier.get("learners", 1) == learners:
            threads = int(earlier.get("threads", threads))
        threads = min(threads, allowed_threads(cores, learners))
    threads = max(threads // learners, 1)

    kernels = TORCH if on_gpu else choose_kernels(settings.kernels)
    left_to_torch = multiplications - (0 if kernels == TORCH else covered_multiplications)
    precision = settings.precision
    if precision == "auto":
        # Small networks, and the CPU kernels, lose as much to the casts as they gain.
        # In oneDNN's bf16 gradient of a convolution, threads spin until all have done each image.
        # Where they share cores with another run, each such wait costs a whole time slice.
        gains = left_to_torch >= LARGE_NETWORK_MULTIPLICATIONS and (on_gpu or threads == 1)
        wanted = earlier.get("precision", "bf16" if gains else "fp32")
        is_forced_lower = settings.kernels in ("generic", "avx2") and not on_gpu
        can_bf16 = has_bf16(device) and not is_forced_lower
        precision = "bf16" if wanted == "bf16" and can_bf16 else "fp32"
    elif precision == "bf16" and not has_bf16(device):
        logger.warning("this hardware only emulates bf16, many times slower than fp32")

    if precision == "bf16":
        left_to_torch = multiplications
    torch_is_idle = left_to_torch < min(multiplications, LARGE_NETWORK_MULTIPLICATIONS)

    # Queueing changes a run, so one that has waited for its updates on a GPU goes on doing so.
    has_waited = was_on_gpu and earlier.get("updates") == "direct"
    updates = "queued" if on_gpu and not has_waited else "direct"
    compute = Compute(
        device,
        precision,
        threads,
        settings.cudnn_deterministic,
        kernels,
        torch_threads=1 if torch_is_idle else threads,
        queues_updates=(updates if settings.updates == "auto" else settings.updates) == "queued",
        cuda_graphs=settings.cuda_graphs and on_gpu,
        learners=learners,
    )
    changes = [
        f"{name} {earlier[name]} is now {value}"
        for name, value in compute.facts().items()
        if earlier.get(name, value) != value
    ]
    if changes:
        logger.warning(f"{', '.join(changes)}: rounding will differ from an unbroken run's")
    return compute


def has_bf16(device: torch.device) -> bool:
    """Whether the device computes in bf16 natively."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # Not oneDNN's own test, which also passes on processors that only emulate it.
    return bool(torch.cpu._is_avx512_bf16_supported())


def _processor_name() -> str:
    capabilities: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return str(capabilities.get("cpu_name") or platform.processor() or platform.machine())


def _keep_freed_memory() -> None:
    """glibc returns each large tensor to the system, and the next update faults it back in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 256 * 2**20)
        mallopt(mmap_threshold, 32 * 2**20)
