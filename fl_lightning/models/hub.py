"""Backbones from timm and from Hugging Face's transformers, by name or from a folder."""

import inspect
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fl_lightning._base.extras import import_extra
from fl_lightning._base.files import absolute, native
from fl_lightning.errors import InputError, first_line, listing, require, suggestion
from fl_lightning.models.backbones import Backbone
from fl_lightning.models.narrow_maps import guard_narrow_maps
from fl_lightning.models.pretrained import HUB_FILE, cached_file, hub_file
from fl_lightning.models.winograd import use_winograd

CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"
# Neither takes part in computing features, so a checkpoint may lack them.
UNUSED = ("mask_token", "num_batches_tracked")


class HubBackbone(Backbone):
    """`build` needs the model's settings alone, and `load_pretrained` its weights."""

    layers: Any

    def __init__(
        self, name: str | Path, pretrained: bool = True, own_normalization: bool = True
    ) -> None:
        super().__init__()
        require(name, f"{type(self).__name__} needs a model's name or folder")
        text = str(name).removeprefix("local-dir:")
        is_a_folder = text != name or text.startswith(("/", ".", "~")) or native(text).is_dir()
        self.name = absolute(text) if is_a_folder else text
        self.pretrained = pretrained
        self.own_normalization = own_normalization

    def build(self, channels: int, height: int, width: int) -> None:
        require(
            not isinstance(self.name, Path) or (self.name / CONFIG).is_file(),
            f"model.backbone.name is no folder with a {CONFIG}: {self.name}",
        )
        self._size = height, width
        with self._explained("create"):
            self._create()
        use_winograd(self)
        guard_narrow_maps(self)

    def load_pretrained(self) -> None:
        if not self.pretrained:
            return
        with self._explained("load the weights of"):
            given = self._pretrained_state()
        needed = self.layers.state_dict()
        missing = [name for name in needed if name not in given and not name.endswith(UNUSED)]
        require(not missing, f"model.backbone.name {self.name} lacks {listing(missing, 3)}")
        needed.update({name: given[name] for name in needed if name in given})
        self.layers.load_state_dict(needed)

    def _create(self) -> None:
        raise NotImplementedError

    def _pretrained_state(self) -> Mapping[str, Tensor]:
        raise NotImplementedError

    def _fitted(self, images: Tensor) -> Tensor:
        """A network that cuts patches would never see the pixels that are left over."""
        if tuple(images.shape[2:]) != self._size and self._is_enlarged:
            images = functional.interpolate(images, self._size, mode="bilinear")
        return images.expand(-1, self._num_channels, -1, -1)

    def _take_patches_of(self, patch: object) -> None:
        sides = (patch, patch) if isinstance(patch, int) else patch
        given = self._size
        if isinstance(sides, tuple | list) and len(sides) == 2:
            height, width = (side + -side % step for side, step in zip(given, sides, strict=True))
            self._size = height, width
        self._is_enlarged = self._size != given

    def _expect(self, channels: int, mean: Any, std: Any) -> None:
        self._num_channels = channels
        self._normalisation = (mean, std) if self.own_normalization else None

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        # The libraries pass on the errors of files, of HTTP clients and of each architecture.
        except Exception as error:
            is_local = isinstance(self.name, Path) or action == "create"
            remedy = (
                f"Check the model's files, and that it takes images of {self._size[0]}x"
                f"{self._size[1]}"
                if is_local
                else "Run it once on a machine with internet, such as the login node"
            )
            raise InputError(
                f"cannot {action} model.backbone.name {self.name} ({first_line(error)}). {remedy}"
            ) from error


class Timm(HubBackbone):
    """Any model of the timm library, without its classifier. It needs the extra `timm`.

    Images of shape (B, channels, height, width) give the model's pooled features. A grey channel
    is repeated. A transformer is built for the images' size, and timm resamples its position
    embeddings. Images whose sides are no multiple of its patches are enlarged to the next one.

    Args:
        name: A name that timm knows, such as `resnet18.a1_in1k`, a Hugging Face id, or a folder
            with timm's `config.json` and the weights.
        pretrained: Whether to load the model's weights. If not, they are random.
        own_normalization: Whether pixels get the model's own mean and deviation, while `Client`'s
            `mean` and `std` are both left at 0.5.

    Examples:
        >>> from fl_lightning import Client
        >>> from fl_lightning.models import Timm
        >>> model = Client(Timm("resnet10t", pretrained=False))
        >>> model.build((1, 32, 32), num_classes=5, seed=0)
        >>> model.num_features, model.pixel_mean.flatten()
        (512, tensor([0.4850, 0.4560, 0.4060]))
    """

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(self._fitted(images))

    def _create(self) -> None:
        self.layers = self._model(num_classes=0)
        self._take_patches_of(getattr(getattr(self.layers, "patch_embed", 0), "patch_size", None))
        if self._is_enlarged:
            self.layers = self._model(num_classes=0)
        settings = self.layers.pretrained_cfg
        self._usual_size = settings["input_size"][1]
        self._expect(settings["input_size"][0], settings["mean"], settings["std"])

    def _pretrained_state(self) -> Mapping[str, Tensor]:
        settings, overlay = self.layers.pretrained_cfg, None
        if repository := self._repository():
            hub_file(repository, HUB_FILE, "model.backbone.name")
        elif not isinstance(self.name, Path):
            require(
                settings.get("hf_hub_id") or settings.get("url"),
                f"timm has no weights for {self.name}: set model.backbone.pretrained=false",
            )
            # timm would ask the hub first, and wait for it on a node without a network.
            if (home := settings.get("hf_hub_id")) and (file := cached_file(home, HUB_FILE)):
                overlay = {"file": str(file), "custom_load": False}
        # Only with its classifier does timm insist on every tensor.
        return self._model(pretrained=True, pretrained_cfg_overlay=overlay).state_dict()

    def _model(self, **arguments: Any) -> nn.Module:
        timm = import_extra("timm", "the backbone Timm")
        name = self.name
        if repository := self._repository():
            name = hub_file(repository, CONFIG, "model.backbone.name").parent
        if isinstance(name, Path):
            name = f"local-dir:{name}"
        elif not timm.is_model(name):
            close = suggestion(name, timm.list_models())
            raise InputError(f"model.backbone.name: timm has no model {name}{close}")
        # Most convolutional networks take any size, and no such argument.
        with suppress(TypeError):
            return timm.create_model(name, img_size=self._size, **arguments)
        return timm.create_model(name, **arguments)

    def _repository(self) -> str | None:
        is_an_id = isinstance(self.name, str) and "/" in self.name
        return str(self.name).rpartition(":")[2] if is_an_id else None


class Transformers(HubBackbone):
    """Any image model of Hugging Face's transformers library. It needs the extra `transformers`.

    Images of shape (B, channels, height, width) give the model's pooled output. A model without
    one, such as ViT, gives its class token, or else the mean of its last layer. Of a model for
    images and text, such as CLIP, the image encoder is used. A grey channel is repeated. Position
    embeddings are interpolated to the images' size, and images whose sides are no multiple of the
    patches are enlarged to the next one. Code in a model's repository is never run.

    Args:
        name: A Hugging Face id such as `facebook/dinov2-small`, or a folder that `save_pretrained`
            wrote.
        pretrained: Whether to load the model's weights. If not, they are random.
        own_normalization: Whether pixels get the mean and deviation of the model's image processor,
            while `Client`'s `mean` and `std` are both left at 0.5.

    Examples:
        A tiny vision transformer, from a folder:

        >>> from tempfile import TemporaryDirectory
        >>> from transformers import ViTConfig
        >>> from fl_lightning import Client
        >>> from fl_lightning.models import Transformers
        >>> with TemporaryDirectory() as folder:
        ...     ViTConfig(hidden_size=24, num_hidden_layers=1).save_pretrained(folder)
        ...     model = Client(Transformers(folder, pretrained=False, own_normalization=False))
        ...     model.build((1, 32, 32), num_classes=5, seed=0)
        >>> model.num_features
        24
    """

    def forward(self, images: Tensor) -> Tensor:
        output = self.layers(pixel_values=self._fitted(images), **self._arguments)
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled
        last = output.last_hidden_state
        if last.dim() == 4:
            return last.mean((2, 3))
        return last[:, 0] if self._has_class_token else last.mean(1)

    def _create(self) -> None:
        library = import_extra("transformers", "the backbone Transformers")
        config = self._config(library)
        with _quiet(library):
            model = library.AutoModel.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
        self.layers = _encoder(model)
        accepted = inspect.signature(self.layers.forward).parameters
        require(
            "pixel_values" in accepted,
            f"model.backbone.name {self.name} is a {type(model).__name__}, which takes no images",
        )
        self._arguments = dict.fromkeys({"interpolate_pos_encoding"} & accepted.keys(), True)
        self._has_class_token = any("cls_token" in name for name in self.layers.state_dict())
        config = getattr(config, "vision_config", config)
        self._take_patches_of(getattr(config, "patch_size", None))
        self._usual_size = getattr(config, "image_size", None)
        mean, std = self._mean_and_std() if self.own_normalization else (None, None)
        self._expect(getattr(config, "num_channels", 3), mean, std)

    def _pretrained_state(self) -> Mapping[str, Tensor]:
        library = import_extra("transformers", "the backbone Transformers")
        arguments = {"config": self._config(library), "dtype": torch.float32}
        arguments |= {"trust_remote_code": False, "output_loading_info": True}
        is_here = isinstance(self.name, Path) or bool(cached_file(self.name, HUB_FILE))
        with _quiet(library):
            model, report = library.AutoModel.from_pretrained(
                str(self.name), local_files_only=is_here, **arguments
            )
        tensors = model.state_dict(keep_vars=True)
        drawn = {id(tensors[name]) for name in report["missing_keys"]}
        state = _encoder(model).state_dict(keep_vars=True)
        return {name: one for name, one in state.items() if id(one) not in drawn}

    def _config(self, library: Any) -> Any:
        folder = str(self._file(CONFIG).parent)
        config = library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # A masked autoencoder would hide most patches, in evaluation too.
        if hasattr(config, "mask_ratio"):
            config.mask_ratio = 0.0
        return config

    def _mean_and_std(self) -> tuple[Any, Any]:
        remedy = "set model.backbone.own_normalization=false, and give model.mean and model.std"
        try:
            settings = json.loads(self._file(PREPROCESSOR).read_bytes())
        except (InputError, OSError) as error:
            raise InputError(
                f"cannot read the {PREPROCESSOR} of {self.name} ({first_line(error)}). If it has "
                f"none, {remedy}"
            ) from error
        mean, std = settings.get("image_mean"), settings.get("image_std")
        if settings.get("do_normalize") is False:
            mean, std = 0.0, 1.0
        require(None not in (mean, std), f"{self.name} names no mean and deviation: {remedy}")
        # Processors start from values up to 255, and not all of them divide by that.
        factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
        mean, std = (torch.tensor(one, dtype=torch.float64) for one in (mean, std))
        mean = mean + bool(settings.get("rescale_offset"))
        return (mean / (255 * factor)).tolist(), (std / (255 * factor)).tolist()

    def _file(self, name: str) -> Path:
        if isinstance(self.name, Path):
            return self.name / name
        return hub_file(self.name, name, "model.backbone.name")


def _encoder(model: Any) -> Any:
    encoder = getattr(model, "vision_model", model)
    # A dense layer on the class token, which classifiers do not use and checkpoints seldom have.
    if hasattr(getattr(encoder, "pooler", None), "dense"):
        encoder.pooler = None
    return encoder


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """It would draw a bar, and list the classifier's weights as unexpected."""
    log = transformers.logging
    level, had_bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity(logging.ERROR)
    log.disable_progress_bar()
    try:
        yield
    finally:
        log.set_verbosity(level)
        if had_bars:
            log.enable_progress_bar()
