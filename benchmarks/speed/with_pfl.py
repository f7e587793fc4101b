"""FedAvg in pfl-research. Several workers are started by torchrun."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.pytorch import PyTorchDataDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn
from user_code import Augmented, client_tensors, evaluate, initial_model, loss_of, optimizer
from work import Clock, client_data, options


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layout = torch.channels_last if given.channels_last else torch.contiguous_format
        self.net = initial_model(given.folder, work).to(memory_format=self.layout)

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images.contiguous(memory_format=self.layout))

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return loss_of(work, self(images), labels.long())

    @torch.no_grad()
    def metrics(self, images: Tensor, labels: Tensor) -> dict[str, Weighted]:
        return {"loss": Weighted(self.loss(images, labels).item() * len(labels), len(labels))}


class WithoutEvaluation(FederatedAveraging):
    """pfl would score each client twice in the first round, which the others do not."""

    def get_next_central_contexts(self, *arguments: Any) -> Any:
        contexts, *rest = super().get_next_central_contexts(*arguments)
        return contexts and tuple(replace(one, do_evaluation=False) for one in contexts), *rest


class Timer(TrainingProcessCallback):
    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
        clock.round_ended()
        return False, Metrics()


def dataset_of(client: int) -> Any:
    if work.augmented:
        data = Augmented(work, *client_data(given.folder, work, client))
        return PyTorchDataDataset(data, shuffle=True)
    images, labels = client_tensors(given.folder, work, client)
    order = torch.randperm(len(labels))
    return Dataset((images[order], labels[order]))


if __name__ == "__main__":
    given, clock = options(), Clock()
    work = given.work
    torch.set_num_threads(given.threads)
    np.random.seed(0)
    module = Model()
    server = torch.optim.SGD(module.parameters(), lr=1)
    model = PyTorchModel(module, lambda parameters, **_: optimizer(work, parameters), server)
    clients = FederatedDataset(dataset_of, get_user_sampler("minimize_reuse", range(work.clients)))
    WithoutEvaluation().run(
        NNAlgorithmParams(work.rounds, work.rounds, work.cohort, val_cohort_size=0),
        SimulatedBackend(clients, clients, [WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=work.epochs,
            local_learning_rate=work.sgd["lr"],
            local_batch_size=work.batch_size,
        ),
        NNEvalHyperParams(work.batch_size),
        [Timer()],
        send_metrics_to_platform=False,
    )
    if os.environ.get("RANK", "0") == "0":
        clock.report(*evaluate(module, given.folder, work, given.device))
