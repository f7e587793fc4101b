from pathlib import Path

from fl_lightning._base.files import absolute
from fl_lightning.data.catalog import SPLIT_SPELLINGS, Catalog, Source
from fl_lightning.data.finding import files_under, is_folder, visible_entries
from fl_lightning.data.first_release import is_image
from fl_lightning.data.labels import Classes, rank_labels
from fl_lightning.errors import listing, require


class ImageFolder(Source):
    """Images in one folder per class, under `train`, `val` and `test` folders or without them.

    The layout is `<class>/<image>` or `train/<class>/<image>`, and a class's folder may have
    subfolders. Folders that are named by numbers are ordered by value. Words are ordered by
    `classes`; without it, more than two of them count as having no order.

    Args:
        path: The top folder.
        classes: The class folders' names, from the lowest grade to the highest. Numbers need none.

    Examples:
        >>> from pathlib import Path
        >>> from tempfile import mkdtemp
        >>> from PIL import Image
        >>> from fl_lightning.data import ImageFolder
        >>> scans = Path(mkdtemp())
        >>> for grade in ("none", "mild", "severe"):
        ...     (scans / grade).mkdir()
        ...     Image.new("L", (8, 8)).save(scans / grade / "1.png")
        >>> catalog = ImageFolder(scans, classes=["none", "mild", "severe"]).read()
        >>> catalog.names, catalog.labels.tolist()
        (['mild/1.png', 'none/1.png', 'severe/1.png'], [1, 0, 2])
    """

    def __init__(self, path: str | Path, classes: Classes | None = None) -> None:
        self.path = absolute(path)
        self.classes = classes

    def read(self) -> Catalog:
        require(self.path.is_dir(), f"data.source.path is not a folder: {self.path}")
        parts = {
            self.path / entry.name: SPLIT_SPELLINGS[entry.name.lower()]
            for entry in visible_entries(self.path)
            if is_folder(entry) and entry.name.lower() in SPLIT_SPELLINGS
        } or {self.path: "train"}
        files, names, labels, splits, skipped = [], [], [], [], []
        prefix = len(self.path.parts)
        for file in files_under(self.path):
            steps = file.parts[prefix:]
            top, inside = (steps[:0], steps) if self.path in parts else (steps[:1], steps[1:])
            split = parts.get(self.path.joinpath(*top))
            if split and len(inside) > 1 and is_image(file):
                files.append(file)
                names.append("/".join(steps))
                labels.append(inside[0])
                splits.append(split)
            elif len(steps) > 1 or is_image(file):
                skipped.append("/".join(steps))
        require(
            files,
            f"no images in class folders under {self.path}: "
            "expected <class>/<image> or train/<class>/<image>",
        )
        ranking = rank_labels(labels, self.classes)
        notes = ranking.notes
        if skipped:
            notes.append(f"Left out, as not images in a class folder: {listing(skipped, 3)}")
        kept = [image for image, label in enumerate(labels) if label in ranking.ranks]
        return Catalog(
            [files[image] for image in kept],
            [ranking.ranks[labels[image]] for image in kept],
            ranking.classes,
            [names[image] for image in kept],
            [splits[image] for image in kept],
            ordered=ranking.ordered,
            notes=notes,
            problems=[
                f"{name}: {ranking.refused[label]}"
                for name, label in zip(names, labels, strict=True)
                if label in ranking.refused
            ],
        )
