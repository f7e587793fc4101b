"""PyTorch's switches that decide which kernels run, and so the bits.

Every worker sets them from the run's settings. What a script has set in its own process would
reach the first worker alone.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
import torch.utils.deterministic
from torch.backends import cuda

from fl_lightning.runtime.switches import attribute_set, switched, variables_by_default

TF32 = bool | Literal["convolutions"]

# These modules replace themselves with objects, whose attributes type checkers cannot see.
cudnn: Any = torch.backends.cudnn
mkldnn: Any = torch.backends.mkldnn

# These have deterministic forms, but take them only where PyTorch may refuse other operations.
FUSED_ATTENTION = (
    (cuda.enable_flash_sdp, cuda.flash_sdp_enabled),
    (cuda.enable_mem_efficient_sdp, cuda.mem_efficient_sdp_enabled),
    (cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled),
)


@contextmanager
def kernels_chosen(on_cuda: bool, deterministic: bool | None, tf32: TF32) -> Iterator[None]:
    with ExitStack() as undo:
        convolutions = bool(tf32) if on_cuda else _is_tf32(cudnn.conv)
        undo.enter_context(_rounding(on_cuda and tf32 is True, convolutions))
        if on_cuda and deterministic is False:
            undo.enter_context(algorithms_chosen(deterministic=False))
            undo.enter_context(attribute_set(cudnn, "benchmark", True))
        elif on_cuda or deterministic:
            undo.enter_context(_repeatable(strict=bool(deterministic)))
        yield


def kernels_in_use(device: torch.device) -> dict[str, Any]:
    """As PyTorch has them now. A CPU's kernels repeat their bits without being asked."""
    if device.type != "cuda":
        return {"deterministic": True, "tf32": False}
    in_convolutions = _is_tf32(cudnn.conv) and "convolutions"
    asked = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return {
        "deterministic": "warn" if asked and only_warns else asked,
        "tf32": _is_tf32(cuda.matmul) or in_convolutions,
    }


@contextmanager
def _repeatable(strict: bool) -> Iterator[None]:
    if cudnn.benchmark:
        _overruled("torch.backends.cudnn.benchmark", "trainer.deterministic=false")
    with ExitStack() as undo:
        undo.enter_context(variables_by_default(CUBLAS_WORKSPACE_CONFIG=":4096:8"))
        undo.enter_context(algorithms_chosen(deterministic=True, warn_only=not strict))
        undo.enter_context(attribute_set(cudnn, "benchmark", False))
        # This would cost a kernel for each new tensor, and changes no result.
        undo.enter_context(
            attribute_set(torch.utils.deterministic, "fill_uninitialized_memory", False)
        )
        for enable, is_enabled in () if strict else FUSED_ATTENTION:
            undo.enter_context(switched(enable, is_enabled(), False))
        yield


@contextmanager
def algorithms_chosen(deterministic: bool, warn_only: bool = False) -> Iterator[None]:
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic, warn_only=only_warned)


@contextmanager
def _rounding(products: bool, convolutions: bool) -> Iterator[None]:
    """Of PyTorch's two interfaces, the older sets both, but can be read only if they agree."""
    parts = [cuda.matmul, mkldnn.matmul, cudnn.conv, cudnn.rnn]
    before = [part.fp32_precision for part in parts]
    level = "medium" if before[1] == "bf16" else "high" if before[0] == "tf32" else "highest"
    if level != "highest" and not products:
        _overruled("torch.set_float32_matmul_precision", "trainer.tf32=true, on a GPU")
    if before[2] != "tf32" and convolutions:
        _overruled("torch.backends.cudnn.allow_tf32", "trainer.tf32=false")
    torch.set_float32_matmul_precision("high" if products else "highest")
    cudnn.allow_tf32 = convolutions
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(level)
        cudnn.allow_tf32 = before[2] == "tf32"
        for part, precision in zip(parts, before, strict=True):
            part.fp32_precision = precision


def _is_tf32(operation: Any) -> bool:
    return operation.fp32_precision == "tf32"


def _overruled(switch: str, setting: str) -> None:
    warnings.warn(f"{switch} has no effect on a run: use {setting}", stacklevel=1)
