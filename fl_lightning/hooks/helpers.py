"""Computations that several methods need."""

import torch

from fl_lightning._base.running_mean import RunningMean
from fl_lightning.client import Client
from fl_lightning.data.samples import Samples
from fl_lightning.hooks.local import Local, Tensors
from fl_lightning.models.network import OWN_PARTS


@torch.no_grad()
def mean_loss(local: Local, samples: Samples) -> float:
    """The head's mean loss over some images, under the client's module as it is now.

    It uses no augmentation, adjusted logits or penalties, and computes no gradients. It does not
    switch the module to eval mode.

    Args:
        local: The client whose module is used.
        samples: The images, such as `local.train` or `local.validation`.

    Examples:
        An untrained model of five classes has a loss near ln 5.

        >>> from fl_lightning import Client, FederatedData, FederatedTrainer
        >>> from fl_lightning.data import Phantom
        >>> from fl_lightning.hooks import Callback, mean_loss
        >>> losses = []
        >>> class LossBefore(Callback):
        ...     def on_client_start(self, local):
        ...         losses.append(mean_loss(local, local.train))
        >>> data = FederatedData(Phantom(train_size=200, test_size=50, side=16))
        >>> trainer = FederatedTrainer(rounds=1, devices=1, callbacks=[LossBefore()])
        >>> results = trainer.fit(Client(), data)
        >>> round(sum(losses) / len(losses), 1)
        1.6
    """
    mean = RunningMean()
    for images, labels in samples.batches():
        with local.autocast():
            logits = local.module(images)
        mean.add(local.module.head.loss(logits.float(), labels), len(labels))
    return float(mean)


def own_parameters(module: Client) -> Tensors:
    """The trainable parameters of the backbone and the head, by name and in order.

    Those of modules that callbacks have added are left out.

    Examples:
        >>> from fl_lightning import Client
        >>> from fl_lightning.hooks import own_parameters
        >>> model = Client()
        >>> model.build((1, 16, 16), num_classes=5, seed=0)
        >>> list(own_parameters(model))[-2:]
        ['head.linear.weight', 'head.linear.bias']
    """
    return {
        name: tensor
        for name, tensor in module.named_parameters()
        if tensor.requires_grad and name.startswith(OWN_PARTS)
    }
