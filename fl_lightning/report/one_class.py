"""Warning of models that give every image the same class."""

from fl_lightning.errors import listing
from fl_lightning.report.layout import joined
from fl_lightning.report.records import Record
from fl_lightning.tracking.tables import one_class_warning


def one_class_warnings(runs: list[Record]) -> list[str]:
    """`runs` have finished."""
    found = []
    for run in runs:
        classes = run.results["classes"]
        where = {cohort and f"on {cohort}": one.results for cohort, one in run.test_sets().items()}
        flagged = [name for name, one in where.items() if one_class_warning(one["test"], classes)]
        clients = {} if run.has_global_model else run.results["personal"]["clients"]
        count = sum(bool(one_class_warning(own["test"], classes)) for own in clients.values())
        if "" in flagged:
            found.append(run.title)
        elif flagged or count:
            own = f"in {count} of its {len(clients)} clients' models" * bool(count)
            found.append(f"{run.title} ({joined(own, *flagged)})")
    subject = "1 run predicts" if len(found) == 1 else f"{len(found):,} runs predict"
    return [f"{subject} one class for every image: {listing(found, 4, '; ')}"] * bool(found)
