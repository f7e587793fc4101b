"""The `partition` command."""

from collections.abc import Iterator
from contextlib import contextmanager

from fl_lightning._base.console import say
from fl_lightning.data.prepared import PreparedData
from fl_lightning.data.problems import REMEDY, ProblemsError, counted
from fl_lightning.errors import require
from fl_lightning.experiment.identity import Experiment
from fl_lightning.tracking.contact_sheet import draw_contact_sheet
from fl_lightning.tracking.folder import RunFolder
from fl_lightning.tracking.inspection import inspection
from fl_lightning.tracking.tables import Table, partition_table


@contextmanager
def problems_written(folder: RunFolder, experiment: Experiment) -> Iterator[None]:
    """For when they leave too few images to show."""
    try:
        yield
    except ProblemsError as error:
        if error.problems:
            with folder.locked():
                folder.check_partition(experiment)
                folder.write_problems([*error.problems])
            say(f"The problems are in {folder.path / 'problems.txt'}")
        raise


def show_partition(
    data: PreparedData, experiment: Experiment, folder: RunFolder, skip_bad: bool
) -> Table:
    say(inspection(data))
    with folder.locked():
        folder.check_partition(experiment)
        folder.write_partition(data)
        folder.write_problems(data.problems)
        draw_contact_sheet(folder.path / "images.png", data)
    say(f"\npartition.csv, partition.png and images.png are in {folder.path}")
    require(
        skip_bad or not data.problems,
        f"the data has {counted(data.problems)}, listed above and in problems.txt. {REMEDY}",
    )
    return partition_table(data.class_counts("train", "val"), data.layout.client_names)
