"""What a user should know of images that were decoded for a trained model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fl_lightning.data.cache import ImageCache, misread_rows
from fl_lightning.data.survey import blank_notes
from fl_lightning.errors import listing


def image_notes(cache: ImageCache, names: Sequence[str], files: Sequence[Path]) -> Iterator[str]:
    """`names` and `files` are those of the images in the cache."""
    yield from cache.survey.notes(cache.preprocessing)
    yield from blank_notes([names[row] for row in cache.blank], len(cache.blank))
    if misread := [names[row] for row in misread_rows(cache, files)]:
        yield (
            "This model reads DICOM files as the first release did, which shows these wrongly: "
            f"{listing(misread, 20)}. A new run reads them as a viewer does"
        )
