"""The global weights, beside the one resident module that trains every client on a worker."""

import hashlib
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fl_lightning.errors import InputError, require
from fl_lightning.federation.frozen import Frozen, Update
from fl_lightning.hooks import Tensors
from fl_lightning.models.network import OWN_PARTS


class GlobalModel:
    """Parameters lie in one flat tensor, laid out as in the module, so that arithmetic is one op.

    What is frozen stays in the module alone.

    Attributes:
        parameters: Views of the flat tensor, by name.
        buffers: The module's persistent buffers, by name.
        sent: Both of these.
        named: Both, and the frozen tensors too.
        aside: Where parameters have other values for scoring than for training, those that are not
            in place now. Between rounds, they are the trained ones.
        nbytes: What it takes to send the model.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._frozen = Frozen(module)
        frozen, parameters = self._frozen.tensors, dict(module.named_parameters())
        self._all = [(name, one, one.requires_grad) for name, one in parameters.items()]
        self._live: Tensors = {name: one for name, one in parameters.items() if name not in frozen}
        learns = any(one.requires_grad for one in parameters.values())
        require(learns, f"{type(module).__name__} has no parameter to train")
        size, device = sum(map(Tensor.numel, self._live.values())), self._all[0][1].device
        self.flat = torch.empty(size, dtype=torch.float32, device=device)
        self.parameters = self._views(self.flat)
        persistent = module.state_dict().keys()
        buffers = {name: one for name, one in module.named_buffers() if name in persistent}
        self.buffers = {name: one.clone() for name, one in buffers.items() if name not in frozen}
        # Layers may replace a buffer instead of changing it, so it is looked up each time.
        self._buffer_homes = [
            (module.get_submodule(parent), attribute)
            for parent, _, attribute in (name.rpartition(".") for name in self.buffers)
        ]
        self.sent = self.parameters | self.buffers
        self.named = {name: one.detach() for name, one in (parameters | buffers).items()}
        self.named |= self.sent
        self.nbytes = sum(tensor.nbytes for tensor in self.sent.values())
        self.aside: Tensors = {}
        self.take_from_module()

    def take_from_module(self) -> None:
        self._copy(list(self.sent.values()), self._module_tensors())
        self._frozen.accept()

    def reset_module(self) -> None:
        """Leave nothing in the module of the client that had it before."""
        self._frozen.check(thoroughly=False)
        self._copy(self._module_tensors(), list(self.sent.values()))
        self.freeze(())

    def freeze(self, prefixes: tuple[str, ...]) -> bool:
        """Clear gradients and freeze these parameters alone. Says whether any is left to train."""
        for name, tensor, trainable in self._all:
            tensor.grad = None
            tensor.requires_grad_(trainable and not name.startswith(prefixes))
        return any(tensor.requires_grad for tensor in self._live.values())

    @torch.no_grad()
    def parameter_change(self) -> Tensor:
        change = torch.empty_like(self.flat)
        views = self._views(change)
        if change.is_cuda:
            torch._foreach_copy_(list(views.values()), list(self._live.values()))
            return change.sub_(self.flat)
        # One pass through memory, where a GPU would pay for a launch for each tensor.
        for name, tensor in self._live.items():
            torch.sub(tensor, self.parameters[name], out=views[name])
        return change

    def buffer_change(self) -> Tensor:
        """In float64, so that rounding cannot take a variance that has shrunk below zero."""
        now, before = self._joined(self._module_buffers()), self._joined([*self.buffers.values()])
        # A constant mask may hold infinities, whose difference would be NaN.
        return torch.where(now == before, 0, now - before)

    def apply(self, parameter_change: Tensor, buffer_change: Tensor) -> None:
        self._frozen.check(thoroughly=True)
        self.flat += parameter_change
        for name, change in self.unflatten_buffers(buffer_change).items():
            buffer = self.buffers[name]
            value = buffer + change
            buffer.copy_(value if buffer.is_floating_point() else value.round())
        self.reset_module()

    @torch.no_grad()
    def replace(self, parameters: Mapping[str, Tensor]) -> None:
        self._require_known(parameters)
        for name, tensor in parameters.items():
            self.named[name].copy_(tensor)
        if parameters.keys() & self._frozen.tensors.keys():
            self._frozen.accept()
        self.reset_module()

    def score_with(self, parameters: Mapping[str, Tensor]) -> None:
        known = dict(self.module.named_parameters())
        for name, values in parameters.items():
            require(
                name in known and values.shape == known[name].shape,
                f"round.score_with got {name} of shape {tuple(values.shape)}, but the module has "
                "no such parameter",
            )
        self.aside |= {name: one.detach().clone() for name, one in parameters.items()}

    @contextmanager
    def as_trained(self) -> Iterator[None]:
        self._swap()
        yield
        self._swap()

    def _swap(self) -> None:
        if self.aside:
            present = {name: self.named[name].clone() for name in self.aside}
            self.replace(self.aside)
            self.aside = present

    def unflatten_buffers(self, flat: Tensor) -> Tensors:
        parts = flat.split([buffer.numel() for buffer in self.buffers.values()])
        return {
            name: part.view(buffer.shape)
            for (name, buffer), part in zip(self.buffers.items(), parts, strict=True)
        }

    def flatten_buffers(self, changes: Mapping[str, Tensor]) -> Tensor:
        """The reverse of `unflatten_buffers`. A buffer that is left out counts as zero."""
        unknown = [name for name in changes if name not in self.buffers]
        require(
            not unknown, f"a buffer_update names {unknown}, which are not buffers that are sent"
        )
        flat = self.flat.new_zeros(
            sum(map(Tensor.numel, self.buffers.values())), dtype=torch.float64
        )
        views = self.unflatten_buffers(flat)
        for name, change in changes.items():
            views[name].copy_(change)
        return flat

    def unflatten(self, flat: Tensor) -> Tensors:
        views, frozen = self._views(flat), self._frozen.tensors
        return Update(views, frozen) if frozen else views

    def _views(self, flat: Tensor) -> Tensors:
        parts = flat.split([tensor.numel() for tensor in self._live.values()])
        return {
            name: part.as_strided(tensor.shape, tensor.stride())
            for (name, tensor), part in zip(self._live.items(), parts, strict=True)
        }

    @torch.no_grad()
    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The reverse of `unflatten`. A parameter that is left out counts as zero."""
        flat = torch.zeros_like(self.flat)
        views = self._views(flat)
        self._require_known(tensors)
        for name, tensor in self._frozen.left_out_of(tensors).items():
            views[name].copy_(tensor)
        return flat

    def _require_known(self, tensors: Mapping[str, Tensor]) -> None:
        known = {name for name, _, _ in self._all}
        unknown = [name for name in tensors if name not in known]
        require(not unknown, f"an update names {unknown}, which are not parameters of the module")

    @torch.no_grad()
    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        """The parameters go in one call, whose fast path needs one dtype. Buffers have several."""
        count = len(self.parameters)
        torch._foreach_copy_(targets[:count], sources[:count])
        for target, source in zip(targets[count:], sources[count:], strict=True):
            target.copy_(source)

    def _module_buffers(self) -> list[Tensor]:
        return [getattr(parent, attribute) for parent, attribute in self._buffer_homes]

    def _module_tensors(self) -> list[Tensor]:
        return [*self._live.values(), *self._module_buffers()]

    def _joined(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat([tensor.double().flatten() for tensor in (self.flat[:0], *tensors)])


def make_resident(module: nn.Module, device: torch.device) -> None:
    module.to(device)
    for parameter in module.parameters():
        is_last = parameter.dim() == 4 and getattr(module, "_channels_last", True)
        layout = torch.channels_last if is_last else torch.contiguous_format
        parameter.data = parameter.data.to(torch.float32).clone(memory_format=layout)


def load_state(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        cause = textwrap.shorten(str(error), 300)
        raise InputError(f"the model does not fit the checkpoint: {cause}") from error


def weights_sha256(state: Mapping[str, Tensor]) -> str:
    """The hash of a model's backbone and head, without callbacks' additions."""
    digest = hashlib.sha256()
    for name in sorted(state):
        if name.startswith(OWN_PARTS) and isinstance(state[name], Tensor):
            tensor = state[name].detach().cpu().contiguous()
            digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
            digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
