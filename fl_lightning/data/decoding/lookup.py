"""DICOM's lookup tables, as scanners really write them.

pydicom's own functions wrap around in some tables, and trust what a table says of its depth.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .pixels import SCANNER_DEPTHS, UnreadableError

if TYPE_CHECKING:
    from pydicom import DataElement, Dataset

WORD = 2**16
COLOURS = ("Red", "Green", "Blue")


class Table(NamedTuple):
    """`first` is the value that the first entry stands for, and `bits` the declared depth."""

    entries: NDArray
    first: int
    bits: int

    def look_up(self, values: NDArray, signed: bool) -> NDArray:
        """`signed` is whether values may be negative. Files often mistake that in `first`."""
        first, count = self.first, len(self.entries)
        if signed and first >= WORD // 2 and first > values.max():
            first -= WORD
        elif not signed and first + count <= 0:
            first += WORD
        positions = np.rint(values, dtype=np.float64) - first
        return self.entries[positions.clip(0, count - 1).astype(np.intp)]

    @property
    def depth(self) -> int:
        """The declared one, unless the entries exceed it or stay within its darkest quarter."""
        highest = int(self.entries.max())
        used = highest.bit_length()
        if used in (self.bits - 1, self.bits):
            return self.bits
        if used >= 8 and highest == 2**used - 1:
            return used
        return min(depth for depth in SCANNER_DEPTHS if depth >= used)


def has_table(dataset: "Dataset", sequence: str) -> bool:
    return any(item.get("LUTData") is not None for item in (dataset.get(sequence) or [])[:1])


def first_table(dataset: "Dataset", sequence: str) -> Table:
    item = dataset[sequence][0]
    count, first, bits = _descriptor(item["LUTDescriptor"], dataset)
    return Table(_entries(item["LUTData"], count, bits, dataset), first, bits)


def palette(dataset: "Dataset") -> Table:
    """Each entry has three colours."""
    from pydicom.pixels import apply_color_lut

    if "RedPaletteColorLookupTableDescriptor" not in dataset:
        raise UnreadableError("its pixels refer to a palette that it lacks")
    count, first, bits = _descriptor(dataset["RedPaletteColorLookupTableDescriptor"], dataset)
    if "RedPaletteColorLookupTableData" not in dataset:
        segmented = apply_color_lut(np.arange(first, first + count), dataset)
        return Table(segmented[:, :3], first, bits)
    planes = [dataset[f"{colour}PaletteColorLookupTableData"] for colour in COLOURS]
    return Table(np.stack([_entries(one, count, bits, dataset) for one in planes], 1), first, bits)


def numbers(element: "DataElement", dataset: "Dataset") -> NDArray:
    """An element's 16-bit words, which pydicom gives as numbers or else as bytes."""
    value: Any = element.value
    if not isinstance(value, bytes):
        return np.array([] if value is None else value, np.int64).ravel()
    is_big_endian = dataset.original_encoding[1] is False and element.VR != "OB"
    padded = value + b"\0" * (len(value) % 2)
    return np.frombuffer(padded, ">u2" if is_big_endian else "<u2").astype(np.int64)


def _descriptor(element: "DataElement", dataset: "Dataset") -> tuple[int, int, int]:
    found = numbers(element, dataset).tolist()
    if len(found) != 3:
        raise UnreadableError(f"its {element.name} has {len(found)} numbers, not 3")
    return found[0] % WORD or WORD, found[1], found[2]


def _entries(element: "DataElement", count: int, bits: int, dataset: "Dataset") -> NDArray:
    words = numbers(element, dataset).astype("<u2")
    if len(words) < count and len(words) == (count + 1) // 2:
        return words.view(np.uint8)[:count]
    # Some writers leave out the last of 65,536 entries, a number that does not fit in a word.
    if len(words) < min(count, WORD - 1):
        raise UnreadableError(f"its {element.name} has {len(words):,} of {count:,} entries")
    in_high_bytes = bits == 8 and not (words % 256).any()
    return (words >> 8 if in_high_bytes else words)[:count]
