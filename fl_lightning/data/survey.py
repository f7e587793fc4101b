"""What a set's files are like, and the preprocessing that follows from it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from fl_lightning.data.decoding import Header, Preprocessing, Window
from fl_lightning.data.decoding.pixels import SCANNER_DEPTHS
from fl_lightning.errors import listing

LONGEST_DEFAULT_SIDE = 640
SIZES_KEPT = 10
BLANKS_SHOWN = 20


@dataclass(frozen=True)
class Survey:
    """Plain values, as a cache's index stores them.

    Attributes:
        sizes: Height, width and count of the commonest of `size_count` sizes.
        kinds: Counts by format, depth and colour.
        used_bits: By the bits that their brightest pixel needs, the 16-bit files of unknown range.
    """

    sizes: list[list[int]]
    size_count: int
    kinds: dict[str, int]
    channels: int
    deep: bool
    used_bits: list[int]

    @classmethod
    def of(cls, headers: Iterable[Header | str]) -> Self:
        sizes: Counter[tuple[int, int]] = Counter()
        kinds: Counter[str] = Counter()
        channels, deep, used_bits = 1, False, [0] * 17
        for header in headers:
            if isinstance(header, Header):
                sizes[header.shape[1:]] += 1
                kinds[header.kind] += 1
                channels, deep = max(channels, header.shape[0]), deep or header.deep
                if header.used_bits is not None:
                    used_bits[header.used_bits] += 1
        commonest = [[*size, count] for size, count in sizes.most_common(SIZES_KEPT)]
        return cls(commonest, len(sizes), dict(kinds.most_common()), channels, deep, used_bits)

    def notes(self, preprocessing: Preprocessing) -> list[str]:
        notes = []
        height, width, _ = self.sizes[0]
        if self.size_count > 1 or (height, width) != preprocessing.shape[1:]:
            notes.append(f"Images are resized; their commonest size is {height}x{width}")
        depths = preprocessing.bit_depths
        read_as: Counter[int] = Counter()
        for bits, count in enumerate(self.used_bits):
            read_as[next((depth for depth in depths if depth >= bits), depths[-1])] += count
        if parts := [f"{count:,} as {depth}-bit" for depth, count in (+read_as).items()]:
            notes.append(f"16-bit files are read: {', '.join(parts)} (data.bit_depth)")
        if clipped := sum(self.used_bits[depths[-1] + 1 :]):
            notes.append(f"{clipped:,} of them have brighter pixels, which are clipped")
        return notes


@dataclass(frozen=True)
class ImageSettings:
    """What the user asks of the preprocessing. None leaves it to the survey."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    bit_depth: int | None = None
    window: Window | None = None
    as_first_release: bool = False

    def settle(self, survey: Survey) -> Preprocessing:
        height, width, _ = survey.sizes[0] if survey.sizes else (1, 1, 0)
        scale = min(1, LONGEST_DEFAULT_SIDE / max(height, width))
        size = self.size or (max(1, round(height * scale)), max(1, round(width * scale)))
        depths = (self.bit_depth,) if self.bit_depth else _depths(survey.used_bits)
        shape = self.channels or survey.channels, *size
        bits = 16 if survey.deep else 8
        return Preprocessing(shape, bits, depths, self.window, self.as_first_release)


def blank_notes(names: Sequence[str], shown: int = BLANKS_SHOWN) -> list[str]:
    if not names:
        return []
    return [
        f"{len(names):,} image{' is' if len(names) == 1 else 's are'} blank, of one colour "
        f"throughout: {listing(names, shown)}. A window may miss all of an image's values "
        "(data.window), or its picture may lie in its transparency, which is ignored"
    ]


def _depths(used_bits: list[int]) -> tuple[int, ...]:
    """One scale for the set, so that a dark image stays darker than a bright one.

    Beside files that use all 16 bits, those that fit in 12 would be nearly black, and are taken to
    come from another scanner. The larger depths are for images that a model meets later.
    """
    most = max((bits for bits, count in enumerate(used_bits) if count), default=16)
    depths = tuple(depth for depth in SCANNER_DEPTHS if depth >= most)
    return (12, 16) if depths == (16,) else depths
