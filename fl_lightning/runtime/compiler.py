"""`torch.compile`, set up so that the code it makes depends on the call alone.

Left to itself, it goes by the calls that a process has seen before and by timings, both of which
differ between workers, and between a run and its resume.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
from torch import nn

from fl_lightning.errors import InputError, RunError, require
from fl_lightning.runtime.kernels import algorithms_chosen

Backend = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]

REMEDY = "or leave trainer.compile off"
SETTINGS: dict[str, dict[str, Any]] = {
    "torch._dynamo.config": {
        # Past either limit, or after an error, a worker would do without what another has compiled.
        "recompile_limit": sys.maxsize,
        "accumulated_recompile_limit": sys.maxsize,
        "suppress_errors": False,
    },
    "torch._functorch.config": {
        "backward_pass_autocast": "off",
        # Both passes are then compiled under the same switches, and fail in the same place.
        "force_non_lazy_backward_lowering": True,
        # A method may go backward through one graph twice.
        "donated_buffer": False,
    },
}
# These choose kernels by timing them.
TIMED = (
    "max_autotune",
    "max_autotune_gemm",
    "max_autotune_pointwise",
    "coordinate_descent_tuning",
    "benchmark_fusion",
)
# A CUDA graph writes over its last outputs, which a method may have kept.
NOT_OFFERED = (*TIMED, "triton.cudagraphs")
INDUCTOR = {
    **dict.fromkeys(NOT_OFFERED, False),
    # Dropout draws from PyTorch's generator, as it does in a batch that is not compiled.
    "fallback_random": True,
    # By default, reductions and padding go by timings too.
    "deterministic": True,
    "shape_padding": False,
    # Or each worker would keep a pool with a process for every core.
    "compile_threads": 1,
}


def require_compiler(on_cuda: bool) -> None:
    for name in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        require(os.environ.get(name) != "1", f"{name} forbids compiling: unset it, {REMEDY}")
    config = import_module("torch._inductor.config")
    for name in NOT_OFFERED:
        require(
            not attrgetter(name)(config),
            f"trainer.compile cannot promise the same bits with Inductor's {name}, which your "
            f"script or a TORCHINDUCTOR_ variable turns on: turn it off, {REMEDY}",
        )
    compiler_version(on_cuda)


def compiler_version(on_cuda: bool) -> str:
    if on_cuda:
        triton = import_module("torch.utils._triton")
        require(
            triton.has_triton(),
            "trainer.compile needs Triton, and a GPU of compute capability 7.0 or more: install "
            f"the Triton that this PyTorch asks for, {REMEDY}",
        )
        return "Triton {}.{}".format(*triton.get_triton_version())
    try:
        program = import_module("torch._inductor.cpp_builder").get_cpp_compiler()
        said = subprocess.check_output([program, "--version"], text=True, errors="replace")
    except (RuntimeError, OSError, subprocess.SubprocessError) as error:
        raise InputError(
            "trainer.compile needs a C++ compiler, and finds none that works: install g++, name "
            f"another in the variable CXX, {REMEDY}"
        ) from error
    return said.partition("\n")[0]


def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    # The threads decide the order of a sum, so they belong in the key of the cache on disk.
    options = INDUCTOR | {"cpp.threads": torch.get_num_threads()}
    with ExitStack() as undo:
        on_cuda = any(getattr(one, "is_cuda", False) for one in inputs)
        if not (on_cuda or torch.are_deterministic_algorithms_enabled()):
            # Unlike PyTorch's own kernels for CPUs, Inductor's may add in the order of arrival.
            undo.enter_context(algorithms_chosen(deterministic=True, warn_only=True))
        return import_module("torch._inductor").compile(graph, inputs, options)


def compiled_forward(backend: Backend) -> Callable[..., Any]:
    """Takes a layer and its arguments. Call it under `compiler_set`."""

    def forward(layer: nn.Module, /, *arguments: Any, **named: Any) -> Any:
        return layer.forward(*arguments, **named)

    # PyTorch keeps what it has compiled with the code object, where an earlier fit's would pile up.
    own = FunctionType(forward.__code__.replace(), globals())
    # Around a break in the graph, a function that once fails to compile is never tried again.
    return torch.compile(own, backend=backend, fullgraph=True, dynamic=False)


@contextmanager
def compiler_set() -> Iterator[None]:
    with ExitStack() as undo:
        for name, values in SETTINGS.items():
            undo.enter_context(import_module(name).patch(values))
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, import_module("torch._dynamo.exc").BackendCompilerFailed):
                # The cause may be this worker's alone, so going on uncompiled could change bits.
                raise RunError(
                    f"compiling failed ({_cause(error)}): mend that, {REMEDY}"
                ) from error
            if "support double backward" in str(error):
                raise RunError(
                    "compiled layers have no gradients of gradients, which this training asks "
                    "for: leave trainer.compile off"
                ) from error
            raise


def _cause(error: Exception) -> str:
    """A C++ compiler's complaint comes after its command."""
    lines = str(getattr(error, "inner_exception", error)).splitlines() or [repr(error)]
    return next((line for line in lines if "error:" in line), lines[0]).strip()
