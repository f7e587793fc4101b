"""FedAvg in Flower's simulation engine, with a Ray actor for each worker."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from user_code import architecture, evaluate, initial_model, train
from work import Clock, options

given, clock = options(), Clock()
work, client_app, server_app = given.work, ClientApp(), ServerApp()


@client_app.train()
def train_client(message: Message, context: Context) -> Message:
    torch.set_num_threads(given.threads)
    model = architecture(work)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    client = int(context.node_config["partition-id"])
    train(model.to(given.device), given.folder, work, client, given.device)
    metrics = MetricRecord({"num-examples": work.images})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@server_app.main()
def serve(grid: Grid, context: Context) -> None:
    def after_round(number: int, _: ArrayRecord) -> None:
        if number:
            clock.round_ended()

    model = initial_model(given.folder, work)
    strategy = FedAvg(
        fraction_train=work.cohort / work.clients,
        fraction_evaluate=0,
        min_train_nodes=work.cohort,
        min_available_nodes=work.clients,
    )
    initial = ArrayRecord(model.state_dict())
    result = strategy.start(grid, initial, work.rounds, evaluate_fn=after_round)
    model.load_state_dict(result.arrays.to_torch_state_dict())
    clock.report(*evaluate(model.to(given.device), given.folder, work, given.device))


if __name__ == "__main__":
    gpus = torch.cuda.device_count() if given.device == "cuda" else 0
    backend = {
        "client_resources": {"num_cpus": given.threads, "num_gpus": min(1, gpus / given.workers)},
        "init_args": {"num_cpus": given.workers * given.threads, "include_dashboard": False},
    }
    run_simulation(server_app, client_app, work.clients, backend_config=backend)
