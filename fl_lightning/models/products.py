"""What the fast convolutions share: a matrix product for each point of a transformed map."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


class Products(torch.autograd.Function):
    """(points, rows, channels) and (points, filters, channels) give (points, rows, filters).

    PyTorch's own gradient of the kernels would come out transposed, and turning it costs a third
    as much as all the products.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor, kernels: Tensor) -> Tensor:
        return torch.bmm(values, kernels.mT)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (gradient,), (values, kernels) = gradients, ctx.saved_tensors
        return (
            torch.bmm(gradient, kernels) if ctx.needs_input_grad[0] else None,
            torch.bmm(gradient.mT, values) if ctx.needs_input_grad[1] else None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        values, kernels = ctx.saved_tensors
        return torch.bmm(tangents[0], kernels.mT) + torch.bmm(values, tangents[1].mT)


@torch.inference_mode(False)
def constant(values: NDArray, dtype: torch.dtype = torch.float32) -> Tensor:
    """It is kept for later calls, which may need gradients even if this one does not."""
    return torch.tensor(values, dtype=dtype).contiguous()
