"""Running Pyro and torch code without touching, or depending on, the caller's global state."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

import pyro
import torch
from pyro.poutine import runtime
from torch.distributions import Distribution

_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def exclusive(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """:func:`isolated`, for a public call. Threads share Pyro's handlers and torch's generator, so they take turns."""
    with _ONE_AT_A_TIME, isolated(seed, device):
        yield


@contextmanager
def isolated(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeded randomness, torch's own defaults, validation off and no outer handlers, until the block ends."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(_exact_products())
        # Pyro restores torch's flag to the value of its own, which may have differed.
        stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        stack.enter_context(pyro.validation_enabled(False))
        stack.enter_context(pyro.poutine.block())
        # The caller's plates and enumeration hold dimensions, which blocking their handlers does not free.
        for allocator in runtime._DIM_ALLOCATOR, runtime._ENUM_ALLOCATOR:
            stack.callback(vars(allocator).update, dict(vars(allocator)))
        runtime._DIM_ALLOCATOR._stack = []
        for kind in {"cpu", *(gpu.type for gpu in gpus)}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if torch.get_default_device().type != "cpu":  # the context slows every torch call
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def _exact_products() -> Iterator[None]:
    """Matrix products in full single precision. With their inputs rounded, as TensorFloat-32 does, fits can fail."""
    backends = torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)
    with ExitStack() as stack:
        for backend in backends:
            if hasattr(backend, "fp32_precision"):  # from torch 2.9
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)  # type: ignore[union-attr]
        with suppress(RuntimeError):  # raised if the caller has used only those newer settings
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


def own_stream(device: torch.device) -> AbstractContextManager[None]:
    """For a step whose use of random numbers, which may depend on the columns, must not change later steps."""
    return isolated(int(torch.randint(1 << 62, ())), device)
