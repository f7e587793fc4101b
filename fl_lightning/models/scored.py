"""How a `Client` is scored by Lightning's own `Trainer`."""

from fl_lightning.models.network import Network


class Scored(Network):
    pass
