from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fl_lightning._base.files import absolute
from fl_lightning._base.spelling import unified
from fl_lightning.data import first_release
from fl_lightning.data.catalog import SPLIT_SPELLINGS, Catalog, Source
from fl_lightning.data.finding import files_under, is_folder, visible_entries
from fl_lightning.data.first_release import is_image
from fl_lightning.data.group_pattern import NO_GROUP, check_pattern, groups_by, spellings
from fl_lightning.data.hints.groups import group_name_hints
from fl_lightning.data.hints.splits import RISK, namesakes, splits_among
from fl_lightning.data.labels import Classes, label_hints, labels_to_ignore, rank_labels
from fl_lightning.data.split_names import split_in
from fl_lightning.errors import listing, require


class _Image(NamedTuple):
    file: Path
    name: str
    label: str
    split: str


class ImageFolder(Source):
    r"""Images in one folder per class, under `train`, `val` and `test` folders or without them.

    The layout is `<class>/<image>` or `train/<class>/<image>`, and a class's folder may have
    subfolders. Folders that are named by numbers are ordered by value. Words are ordered by
    `classes`; without it, more than two of them count as having no order.

    Args:
        path: The top folder.
        classes: The class folders' names, from the lowest grade to the highest. Numbers need none.
        group_pattern: A regular expression that finds the patient in a file's name or path, as
            `(\d+)_` does in `17_left.jpeg`. A patient's images stay in one client and one split.
        ignore_labels: Class folders to leave out, such as that of ungradable images.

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

    def __init__(
        self,
        path: str | Path,
        classes: Classes | None = None,
        group_pattern: str | None = None,
        ignore_labels: Classes | None = None,
    ) -> None:
        check_pattern(group_pattern)
        self.path = absolute(path)
        self.classes = classes
        self.group_pattern = group_pattern
        self.ignore_labels = ignore_labels

    def read(self) -> Catalog:
        require(self.path.is_dir(), f"data.source.path is not a folder: {self.path}")
        notes: list[str] = []
        found, skipped = self._images()
        ignored = labels_to_ignore(
            [one.label for one in found], self.ignore_labels, self.classes, notes
        )
        found = [one for one in found if one.label not in ignored]
        ranking = rank_labels([one.label for one in found], self.classes)
        notes += ranking.notes
        if skipped:
            notes.append(f"Left out, as not images in a class folder: {listing(skipped, 3)}")
        faults = {
            one.name: ranking.refused[one.label] for one in found if one.label in ranking.refused
        }
        group_of = {}
        if pattern := self.group_pattern:
            names = [one.name for one in found]
            groups = groups_by(pattern, spellings(pattern, names), notes)
            group_of = dict(zip(names, unified(groups)[0], strict=True))
            faults |= {name: NO_GROUP for name in names if not group_of[name]}
        kept = [one for one in found if one.name not in faults]
        return Catalog(
            [one.file for one in kept],
            [ranking.ranks[one.label] for one in kept],
            ranking.classes,
            [one.name for one in kept],
            [one.split for one in kept],
            groups=[group_of[one.name] for one in kept if group_of],
            ordered=ranking.ordered,
            notes=[*notes, *label_hints(ranking, self.classes), *self._hints(kept)],
            problems=[f"{name}: {fault}" for name, fault in faults.items()],
        )

    def _split_folders(self) -> dict[Path, str]:
        folders = [self.path / one.name for one in visible_entries(self.path) if is_folder(one)]
        # Names such as `Training Set` count only if no folder can be a class's.
        worded = {one: split for one in folders if (split := split_in(one.name))}
        if (
            len(folders) == len(set(worded.values())) > 1
            and "train" in worded.values()
            and not first_release.applies()
        ):
            return worded
        return {
            one: SPLIT_SPELLINGS[one.name.lower()]
            for one in folders
            if one.name.lower() in SPLIT_SPELLINGS
        }

    def _images(self) -> tuple[list[_Image], list[str]]:
        """Those in class folders, and the names of the other files."""
        parts = self._split_folders() or {self.path: "train"}
        found, skipped = [], []
        prefix = len(self.path.parts)
        for file in files_under(self.path):
            steps = file.parts[prefix:]
            top, inside = (steps[:0], steps) if self.path in parts else (steps[:1], steps[1:])
            split = parts.get(self.path.joinpath(*top))
            if split and len(inside) > 1 and is_image(file):
                found.append(_Image(file, "/".join(steps), inside[0], split))
            elif len(steps) > 1 or is_image(file):
                skipped.append("/".join(steps))
        require(
            found,
            f"no images in class folders under {self.path}: "
            "expected <class>/<image> or train/<class>/<image>",
        )
        return found, skipped

    def _hints(self, images: list[_Image]) -> Iterator[str]:
        names = [one.name for one in images]
        if self.group_pattern is None:
            yield from group_name_hints(names, [(one.label, one.split) for one in images])
        if any(one.split != "train" for one in images):
            return
        if splits := splits_among(names):
            yield (
                f"The images' paths say {listing(splits)}, but only top folders make a split, "
                f"{RISK}: arrange them as train/<class> and test/<class>"
            )
        elif split_in(self.path.name) == "train":
            for folder in namesakes(self.path, "test")[:1]:
                if folder.is_dir() and any(map(is_folder, visible_entries(folder))):
                    yield (
                        f"{folder} looks like the official test split, and is not read: to test "
                        f"on it, set data.source.path to {folder.parent}"
                    )
