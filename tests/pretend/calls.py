"""What Python sees of a tensor on a pretend card, and how one gets there and back."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pretend.cards import card, host_waits, meanwhile, now, put, tensors_in, where

HOST = torch.device("cpu")
FROM_VALUES = ("tensor", "as_tensor", "asarray", "new_tensor")


class Calls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        own = where(args[0]) if args and isinstance(args[0], Tensor) else None
        if name == "__get__":
            answers = {"device": own, "is_cuda": True, "is_cpu": False} if own else {}
            attribute = getattr(func.__self__, "__name__", "")
            return answers[attribute] if attribute in answers else func(*args)
        if func in MOVES:
            return MOVES[func](*args, **kwargs)
        if own and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert {own} device type tensor to numpy. Use Tensor.cpu()")
        if own and name == "tolist":
            host_waits("tolist")
        if kwargs.pop("pin_memory", False):
            return _pinned(self.__torch_function__(func, types, args, kwargs))
        if name == "__deepcopy__":
            with meanwhile(ambient=own, quiet=True):
                return put(func(*args, **kwargs), own)
        if name in ("_parse_to", "device"):
            return func(*args, **kwargs)
        return _on_the_device_of_its_arguments(func, name, args, kwargs)


def _on_the_device_of_its_arguments(func, name, args, kwargs):
    target = next(filter(None, map(where, tensors_in([*args, *kwargs.values()]))), None)
    if is_named := kwargs.get("device") is not None:
        target, kwargs["device"] = card(kwargs["device"]), HOST
    if name in FROM_VALUES:
        return _moved(func(*args, **kwargs), target)
    # On a CPU, but not on CUDA, one_hot reads its labels to check them.
    quiet = now.quiet or (name == "one_hot" and len(args) + len(kwargs) > 1)
    with meanwhile(ambient=target, quiet=quiet):
        result = func(*args, **kwargs)
    return put(result, target) if is_named and isinstance(result, Tensor) else result


def _moved(tensor, target, dtype=None, non_blocking=False, copy=False, **layout):
    source = where(tensor)
    with meanwhile(ambient=None):
        result = tensor.to(dtype=dtype or tensor.dtype, copy=copy or source != target, **layout)
    if source != target and None in (source, target) and not non_blocking:
        host_waits("copy to the host" if source else "copy to the device")
    return put(result, target)


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    like = next(tensors_in([*args, *kwargs.values()]), None)
    target = where(like) if like is not None else card(device) if device else where(tensor)
    layout = {"memory_format": memory_format} if memory_format else {}
    return _moved(tensor, target, dtype, non_blocking, copy, **layout)


def _cuda(tensor, device=None, non_blocking=False):
    return _moved(tensor, card("cuda" if device is None else device), None, non_blocking)


def _pinned(tensor):
    if where(tensor):
        raise RuntimeError("only dense CPU tensors can be pinned")
    return tensor.clone()


MOVES = {
    Tensor.to: _to,
    Tensor.cpu: lambda tensor: _moved(tensor, None),
    Tensor.cuda: _cuda,
    Tensor.type_as: lambda tensor, other: _moved(tensor, where(other), other.dtype),
    Tensor.pin_memory: _pinned,
}
