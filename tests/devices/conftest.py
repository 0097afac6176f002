"""A stand-in for a GPU: tensors that claim torch's ``meta`` device, hold real values, and obey CUDA's rules.

Plain meta tensors have no values, so they can't follow a whole fit through its branches.
"""

import traceback

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

aten = torch.ops.aten
AWAY = torch.device("meta")
INDEXING = {
    aten.index,
    aten.index_put,
    aten.index_put_,
    aten._index_put_impl_,
}  # whose indices may be on the CPU
# On a GPU these wait for the device, to learn a value, a size, or whether a factorisation failed.
READS = {
    *(aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select, aten.bincount),
    *(aten._unique2, aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd),
}
# On CUDA these raise under torch.use_deterministic_algorithms, in some or all of the supported versions of torch.
UNREPEATABLE = {
    *(aten.median.dim, aten.nanmedian.dim, aten.kthvalue.default, aten.cumsum.default, aten.cumsum_.default),
    *(aten.histc.default, aten.put_.default, aten.nll_loss_forward.default),
}


def mapped(kind, change, value):
    """Changes each leaf of a kind. Torch's ``tree_map_only`` would take half of these tests' time."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([mapped(kind, change, each) for each in value])
    if isinstance(value, dict):
        return {key: mapped(kind, change, each) for key, each in value.items()}
    return value


class Away(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=AWAY
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("A tensor on the device outlived the fit.")

    def tolist(self):
        return self.cpu().tolist()


class Operations(TorchDispatchMode):
    """Runs each operation on the values held, and notes the lines that read from the device or upload to it."""

    def __init__(self):
        super().__init__()
        self.transfers = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, op, tensors = kwargs or {}, func.overloadpacket, []
        mapped(torch.Tensor, tensors.append, (args, kwargs))
        assert all(isinstance(x, Away) or x.device != AWAY for x in tensors), f"{func} lost its values"
        away = any(isinstance(x, Away) for x in tensors)
        lands_away = away if kwargs.get("device") is None else kwargs["device"] == AWAY
        if not away and not lands_away:
            return func(*args, **kwargs)
        if func in UNREPEATABLE and (op is not aten.cumsum or args[0].is_floating_point()):
            raise RuntimeError(f"{func} has no deterministic algorithm.")
        indices = [x for x in args[1] if x is not None] if op in INDEXING else []
        home = [x for x in tensors if not isinstance(x, Away) and x.dim()]
        if away and op is not aten.copy_ and any(all(x is not i for i in indices) for x in home):
            raise RuntimeError(f"{func} got tensors on two devices.")
        if home or op in READS or not lands_away or any(i.dtype == torch.bool for i in indices):
            places = (f"{frame.f_globals['__name__']}:{line}" for frame, line in traceback.walk_stack(None))
            self.transfers.append(next((place for place in places if place.startswith("pyro")), "a test"))

        held, options = mapped(Away, lambda x: x.held, (args, kwargs))
        result = func(*held, **options | ({"device": torch.device("cpu")} if "device" in options else {}))
        if op is aten._to_copy or not away:
            return mapped(torch.Tensor, Away, result) if lands_away else result
        if op is aten.copy_:
            return args[0]
        return return_and_correct_aliasing(func, args, kwargs, mapped(torch.Tensor, Away, result))


class Functions(TorchFunctionMode):
    """Steers round torch's short cuts for the meta device, which drop values."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor and isinstance(args[0], Away):
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": AWAY} | kwargs
        if func in (torch.tensor, torch.as_tensor) and not isinstance(args[0], torch.Tensor):
            data = mapped(Away, Away.tolist, args[0])
            return func(data, *args[1:], **kwargs | {"device": "cpu"}).to(kwargs.get("device") or "cpu")
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], Away):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(i) if isinstance(i, list | range | np.ndarray) else i for i in index)
            args = (args[0], index, *(torch.as_tensor(value, dtype=args[0].dtype) for value in args[2:]))
        if func == torch.Tensor.data.__set__ and isinstance(args[0], Away):
            args[0].held = args[1].held
        if func == torch.Tensor.is_meta.__get__:
            return False
        return func(*args, **kwargs)


@pytest.fixture
def device(monkeypatch):
    """Makes ``infer`` fit on the stand-in, and gives its record of transfers."""
    monkeypatch.setattr("pyro_crl._infer.choose_device", lambda *_: AWAY)
    with Functions(), Operations() as operations:
        yield operations
