"""The layers of a `Client`: normalisation, a backbone and a head."""

from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning._base.building import Buildable, built_members
from fl_lightning._base.members import is_shipped
from fl_lightning._base.seeding import reseed
from fl_lightning.data.decoding import Shape
from fl_lightning.errors import require
from fl_lightning.models import freezing, lora, replacing, trial
from fl_lightning.models.backbones import Backbone
from fl_lightning.models.group_norm import use_group_norm
from fl_lightning.models.heads import Head
from fl_lightning.models.kept_features import look_up
from fl_lightning.models.options import Options
from fl_lightning.models.projection import PROJECTION, add_projection
from fl_lightning.models.warm_start import start_from

# The names of the model itself start with these, unlike those of what callbacks add to it.
OWN_PARTS = ("backbone.", f"{PROJECTION}.", "head.")
RULES = ("mode", "median")
DEFAULT_MEAN_AND_STD = (0.5, 0.5)


class Network(Buildable, LightningModule):
    """`Client` sets the attributes, which are its settings."""

    backbone: nn.Module
    head: Head
    additions: nn.ModuleDict
    mean: float | list[float]
    std: float | list[float]
    pixel_mean: Tensor
    pixel_std: Tensor
    _options: Options
    _seeds_itself = True
    # Whether weights and images are laid out with the channels last, which is faster.
    _channels_last = True
    # In a run of the first revision, frozen layers are sent, and are put in training mode too.
    _sets_frozen_apart = True
    # Where the user's code updates them by hand.
    _sends_frozen = False

    def __init__(self) -> None:
        super().__init__()
        self.num_features = 0
        self._validated_rule = RULES[0]
        self._channels = -1
        self._kept_in_eval: set[str] = set()
        self.register_load_state_dict_post_hook(_after_loading)

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting that is changed later takes effect, and is checked, as in the constructor."""
        if name in ("mean", "std"):
            tensor = _per_channel(name, value)
            require(name == "mean" or (tensor > 0).all(), f"std must be positive, not {value}")
            self.register_buffer(f"pixel_{name}", tensor.to(self.device), persistent=False)
        was_its_own = name == "backbone" and brings_normalisation(self._modules.get(name))
        super().__setattr__(name, value)
        if was_its_own:
            self.mean, self.std = self.mean, self.std
        if name in ("mean", "std") and self.num_features:
            self._choose_normalisation()

    def build(self, shape: Shape, num_classes: int, seed: int, pretrained: bool = True) -> None:
        """Create the layers of the head, and of the backbone if it is a `Backbone`.

        Args:
            shape: The images' channels, height and width.
            num_classes: The number of classes.
            seed: Decides the new layers' random weights.
            pretrained: Whether to load the weights that `init_from` or the backbone names.
        """
        self.cpu().float()
        self.additions.clear()
        self._modules.pop(PROJECTION, None)
        self._validated_rule = RULES[0]
        staying = self._take_back_settings()
        reseed(seed, "backbone")
        if isinstance(self.backbone, Backbone):
            self._build_backbone(self.backbone, shape, pretrained and not self._options.init_from)
        resting = freezing.frozen_in_eval_mode(self, built_members(self.head))
        self.num_features = self._adapt_backbone(shape, seed, staying)
        trial.check_classifier(self.backbone, self.num_features)
        if size := self._options.projection_size:
            self._build_projection(size, seed)
        reseed(seed, "head")
        self.head.build(self.num_features, num_classes)
        self._kept_in_eval.clear()
        self._keep_users_modes(resting)
        vars(self)["_unfinished"] = self._options.init_from if pretrained else None, num_classes

    def train(self, mode: bool = True) -> Self:
        """As in PyTorch, but for frozen layers that keep their statistics or their eval mode."""
        super().train(mode)
        for name, layer in self.named_modules() if self._kept_in_eval else ():
            if name in self._kept_in_eval:
                layer.training = False
        return self

    def frozen_state(self) -> dict[str, Tensor]:
        """The parameters and buffers that training leaves alone, by their names in `state_dict`.

        They are the frozen parameters of the backbone, the head and whatever `freeze` names, and
        the buffers of frozen layers that stay in eval mode. They are never sent, so a method need
        not copy or store them either. While a `Phase` trains, what that freezes is among them.

        Examples:
            >>> from fl_lightning import Client
            >>> model = Client(freeze=["backbone."])
            >>> model.build((1, 16, 16), num_classes=5, seed=0)
            >>> sorted(model.state_dict().keys() - model.frozen_state().keys())
            ['head.linear.bias', 'head.linear.weight']
        """
        if self._sends_frozen or not self._sets_frozen_apart:
            return {}
        # Elsewhere, a parameter without a gradient is often one that code updates by hand.
        parts = (*OWN_PARTS, *(self._options.freeze or ()))
        frozen: list[Tensor] = [
            one
            for name, one in self.named_parameters()
            if not one.requires_grad and name.startswith(parts)
        ]
        for name, layer in self.named_modules():
            if name in self._kept_in_eval and f"{name}.".startswith(parts):
                frozen += layer.buffers(recurse=False)
        # A shipped head's buffers are constant tables. With nothing frozen, they count as sent.
        if frozen and is_shipped(type(self.head)):
            frozen += (
                one for name, one in self.head.named_buffers() if name.startswith("criterion.")
            )
        ids = set(map(id, frozen))
        return {key: one for key, one in self.state_dict(keep_vars=True).items() if id(one) in ids}

    def features(self, images: Tensor) -> Tensor:
        """Normalise images with values in [0, 1], and return their features, one row for each."""
        features = None if torch.compiler.is_compiling() else look_up(self, images)
        if features is None:
            features = self._through_backbone(images)
        projection = self._modules.get(PROJECTION)
        return features if projection is None else projection(features)

    def forward(self, images: Tensor) -> Tensor:
        """The head's logits for images with values in [0, 1], one row for each."""
        return self.head(self.features(images))

    def _through_backbone(self, images: Tensor) -> Tensor:
        inputs = ((images - self.pixel_mean) / self.pixel_std).expand(-1, self._channels, -1, -1)
        if not self._channels_last:
            # Grey images count as contiguous either way, but a convolution goes by their strides.
            inputs = inputs.clone(memory_format=torch.contiguous_format)
        return trial.as_features(self.backbone(inputs), self.backbone)

    def _take_back_settings(self) -> dict[str, object]:
        """Leave the user's own layers as they gave them. Returns the settings that stay in them."""
        freezing.thaw(self)
        staying = replacing.put_back(self.backbone)
        for name, value in staying.items():
            require(
                getattr(self._options, name) == value,
                f"model.backbone holds weights that were trained or loaded with {name}={value}: "
                f"keep model.{name} at that, or create the backbone anew",
            )
        return staying

    def _build_backbone(self, backbone: Backbone, shape: Shape, pretrained: bool) -> None:
        backbone.build(max(shape[0], self.pixel_mean.numel(), self.pixel_std.numel()), *shape[1:])
        if pretrained:
            backbone.load_pretrained()
        if backbone._is_built_frozen and self._sets_frozen_apart:
            backbone.requires_grad_(False).train(backbone.training)
        self._choose_normalisation()

    def _build_projection(self, size: int, seed: int) -> None:
        require(
            type(self).features is Network.features,
            f"model.projection_size cannot act, since {type(self).__name__} has a method features "
            "of its own: put the layers there, and unset it",
        )
        reseed(seed, "projection")
        add_projection(self, self.num_features, size)
        self.num_features = size

    def _choose_normalisation(self) -> None:
        if brings_normalisation(self.backbone):
            mean, std = self._mean_and_std()
            # In place, since they follow from the settings, and are no layers that `build` made.
            self.pixel_mean.data = _per_channel("mean", mean).to(self.pixel_mean.device)
            self.pixel_std.data = _per_channel("std", std).to(self.pixel_std.device)

    def _mean_and_std(self) -> tuple[Any, Any]:
        """Those that are in use."""
        own = self.backbone._normalisation if isinstance(self.backbone, Backbone) else None
        return (
            own if own and (self.mean, self.std) == DEFAULT_MEAN_AND_STD else (self.mean, self.std)
        )

    def _adapt_backbone(self, shape: Shape, seed: int, staying: dict[str, object]) -> int:
        """Apply `norm` and `lora_rank`, unless they are `staying`. Returns the features' number."""
        backbone, norm, rank = self.backbone, self._options.norm, self._options.lora_rank
        with lora.adaptable_layers(backbone if rank else nn.Identity()) as layers:
            count = self._count_features(shape)
        if norm and "norm" not in staying:
            use_group_norm(backbone)
        if rank:
            own = backbone.named_parameters()
            freezing.freeze(self, [one for name, one in own if not lora.is_an_adapters(name)])
        if rank and "lora_rank" not in staying:
            reseed(seed, "adapters")
            lora.add_adapters(backbone, layers, rank)
        return self._count_features(shape) if norm or rank else count

    def _finish_build(self) -> None:
        if unfinished := vars(self).pop("_unfinished", None):
            init_from, num_classes = unfinished
            if init_from:
                start_from(self, Path(init_from), num_classes, self._options.lora_rank)
            replacing.note_as_made(self.backbone)
            self._freeze_by_settings()

    def _freeze_by_settings(self) -> None:
        prefixes, has_adapters = tuple(self._options.freeze or ()), bool(self._options.lora_rank)
        freezing.require_matches(self, prefixes)
        chosen = {name: one for name, one in self.named_parameters() if name.startswith(prefixes)}
        adapters = [name for name, _ in self.named_parameters() if lora.is_an_adapters(name)]
        # To freeze the backbone and adapt it is to train the adapters.
        if has_adapters and chosen.keys() >= set(adapters):
            chosen = {name: one for name, one in chosen.items() if not lora.is_an_adapters(name)}
        if prefixes or has_adapters:
            freezing.freeze(self, chosen.values())
            learns = any(one.requires_grad for one in self.parameters())
            require(learns, f"model.freeze={list(prefixes)} leaves nothing to train")
            at_rest = prefixes + ("backbone.",) * has_adapters
            self._keep_in_eval(freezing.layers_at_rest(self, at_rest))

    def _users_modes(self) -> list[nn.Module]:
        """The layers that the user has frozen and left in eval mode."""
        is_any = freezing.frozen_in_eval_mode(self)
        found = is_any and freezing.frozen_in_eval_mode(self, built_members(self, unchanged=True))
        is_promised = isinstance(self.backbone, Backbone) and self.backbone._is_built_frozen
        return found + [self.backbone] * (is_promised and not self.backbone.training)

    def _keep_users_modes(self, layers: list[nn.Module]) -> None:
        if self._sets_frozen_apart:
            self._keep_in_eval(layers)

    def _keep_in_eval(self, layers: Iterable[nn.Module]) -> None:
        chosen = set(layers)
        self._kept_in_eval.update(name for name, one in self.named_modules() if one in chosen)

    @torch.no_grad()
    def _count_features(self, shape: Shape) -> int:
        """Try grey images in one channel and then in three, each in the faster layout first."""
        self.eval()
        failures: list[Exception] = []
        layouts = (True, False) if type(self)._channels_last else (False,)
        for self._channels, self._channels_last in product((-1, 3), layouts):
            try:
                with trial.laid_out(self, shape, self._channels_last) as images:
                    return self.features(images).shape[1]
            except trial.NoFeaturesError:
                raise
            except trial.FAILURES as error:
                failures.append(error)
        # The plain layout's errors are the true ones.
        failures = failures[len(layouts) - 1 :: len(layouts)]
        usual_size = getattr(self.backbone, "_usual_size", None)
        raise trial.unfit_images(shape, failures, usual_size) from failures[0]


def brings_normalisation(backbone: object) -> bool:
    """Whether it is built, and has a say in the pixels' mean and deviation."""
    return isinstance(backbone, Backbone) and "_normalisation" in vars(backbone)


def freshly_evaluating(module: nn.Module) -> None:
    """Eval mode, after the weights have changed. Some layers cache values until they train."""
    module.train()
    module.eval()


def _after_loading(module: nn.Module, _: object) -> None:
    if not module.training:
        freshly_evaluating(module)


def _per_channel(name: str, values: float | Sequence[float]) -> Tensor:
    tensor = torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)
    require(len(tensor) in (1, 3), f"{name} must be one number or three, not {values}")
    return tensor
