"""Where a fit runs."""

import warnings

import torch
from joblib.parallel import get_active_backend

from .._environments.matrices import Matrix, is_lazy
from .._environments.records import Environments


def choose_device(device: str | torch.device | None, data: Environments) -> torch.device:
    """The device that was asked for, or else a GPU that works.

    The default is the CPU where a Dask cluster shares the work, as its workers need not have the client's GPU.
    """
    if device is not None:
        return _checked(device)
    on_cluster = type(get_active_backend()[0]).__name__ == "DaskDistributedBackend" or any(
        isinstance(x, Matrix) and is_lazy(x.whole) for x in data.values
    )
    if on_cluster or not torch.cuda.is_available():
        return torch.device("cpu")
    if fault := _fault(gpu := torch.device("cuda")):
        warnings.warn(f'{fault} The fit runs on the CPU. Pass device="cpu" to choose that.', stacklevel=4)
        return torch.device("cpu")
    return gpu


def _checked(device: str | torch.device) -> torch.device:
    try:
        place = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} is not a device. Pass 'cpu', 'cuda' or None.") from error
    if place.type == "cpu":
        return place
    if place.type != "cuda" or (place.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device={device!r} is not a CPU, or a CUDA GPU of this machine. Pass 'cpu' or None."
        )
    if fault := _fault(place):
        raise ValueError(f'{fault} Install a build of torch that supports it, or pass device="cpu".')
    return place


def _fault(gpu: torch.device) -> str | None:
    """Why the GPU can't be used. Torch counts a GPU as available even if it has no kernels for it."""
    try:
        torch.ones(1, device=gpu).add(1).item()
    except RuntimeError as error:
        return f"This installation of torch can't compute on the GPU ({str(error).splitlines()[0]})."
    return None
