"""Putting the pretend cards in the place of `torch.cuda`."""

import os
import socket

import torch
import torch._dynamo  # Optimisers import it late, and it would look for a real GPU.
import torch.utils._triton
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from pretend import cards
from pretend.calls import HOST, Calls
from pretend.cards import card, now, properties, visible, where
from pretend.kernels import Kernels

REAL = {
    "load": torch.load,
    "autocast": torch.autocast.__init__,
    "group": torch._C._group_tensors_by_device_and_dtype,
    "export": torch.export.export,
    "hostname": socket.gethostname,
}


def install():
    vars(torch.cuda).update(
        is_available=lambda: bool(visible()),
        is_initialized=lambda: bool(visible()),
        device_count=lambda: len(visible()),
        current_device=lambda: now.current,
        set_device=lambda device: setattr(now, "current", card(device).index),
        get_device_properties=properties,
        get_device_name=lambda device=None: properties(device).name,
        get_device_capability=lambda device=None: (properties(device).major, 0),
        is_bf16_supported=lambda including_emulation=True: properties().major >= 8,
        is_current_stream_capturing=lambda: False,
        mem_get_info=lambda device=None: (properties(device).total_memory,) * 2,
        max_memory_allocated=lambda device=None: 0,
        max_memory_reserved=lambda device=None: 0,
        reset_peak_memory_stats=lambda device=None: None,
        synchronize=lambda device=None: cards.host_waits("synchronize"),
        manual_seed=cards.seed,
        manual_seed_all=lambda seed: cards.seed(seed, range(len(visible()))),
        get_rng_state=cards.get_rng_state,
        set_rng_state=cards.set_rng_state,
        set_sync_debug_mode=lambda mode: setattr(now, "sync_mode", mode),
    )
    torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda self: None
    torch.load, torch.autocast.__init__, torch.export.export = _load, _autocast, _export
    torch._C._group_tensors_by_device_and_dtype = _group
    # Tracing would get no further than the modes below, so what is compiled runs as it is.
    torch.compile = lambda function, **_: function
    vars(torch.utils._triton).update(has_triton=lambda: True, get_triton_version=lambda: (0, 0))
    socket.gethostname = _hostname
    Calls().__enter__()
    Kernels().__enter__()


def _load(file, map_location=None, **settings):
    content = REAL["load"](file, map_location="cpu", **settings)
    return apply_to_collection(content, Tensor, lambda tensor: tensor.to(map_location or "cpu"))


def _autocast(self, device_type, *arguments, **settings):
    REAL["autocast"](self, "cpu", *arguments, **settings)


def _group(*arguments):
    found = REAL["group"](*arguments).items()
    return {(where(value[0][0][0]) or HOST, dtype): value for (_, dtype), value in found}


def _export(*arguments, **settings):
    """Export traces with modes of its own, and on the CPU."""
    with torch.overrides._pop_mode_temporarily(), _disable_current_modes():
        return REAL["export"](*arguments, **settings)


def _hostname():
    """A node is named by an address on loopback, which needs no name server."""
    if "PRETEND_NODE" not in os.environ:
        return REAL["hostname"]()
    return f"127.0.1.{int(cards.node()) + 1}"
