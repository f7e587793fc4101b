"""Drawing takes most of a tiny run's time, and is covered by the tests of the command line."""

from fl_lightning.runtime.forking import start_process
from fl_lightning.tracking import folder, results


def switch_off(replace=setattr):
    replace(results, "plot_curves", _nothing)
    replace(results, "plot_confusion", _nothing)
    replace(folder, "plot_partition", _nothing)


def start_process_without(target, *arguments):
    return start_process(_without, target, *arguments)


def _without(target, *arguments):
    switch_off()
    target(*arguments)


def _nothing(*_):
    pass
