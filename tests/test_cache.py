import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import write_image

from fl_lightning import InputError
from fl_lightning.data.cache import open_cache
from fl_lightning.data.images import ArrayImages, FileImages


def cached(*names, size=None, channels=None):
    return open_cache(FileImages([Path(name) for name in names]), Path("cache"), size, channels)


@pytest.mark.parametrize("name", ["deep.png", "deep.tif"])
@pytest.mark.parametrize(
    ("stored", "expected"),
    [([0, 255, 256, 4095, 65535], [0, 1, 1, 16, 255]), ([0, 1024, 4095], [0, 64, 255])],
)
def test_sixteen_bit_images_keep_their_contrast(name, stored, expected):
    Image.fromarray(np.array([stored], np.uint16)).save(name)
    assert cached(name).pixels.ravel().tolist() == expected


def test_modes_and_sizes_become_one_shape():
    red = Image.new("RGB", (6, 4), (255, 0, 0))
    red.convert("RGBA").save("rgba.png")
    red.convert("P").save("palette.png")
    red.convert("CMYK").resize((20, 9)).save("cmyk.tif")
    write_image("grey.png", 7, size=(30, 30))
    pixels = cached("rgba.png", "palette.png", "cmyk.tif", "grey.png").pixels
    assert pixels.shape == (4, 4, 6, 3)
    assert (pixels[:3] == (255, 0, 0)).all()
    assert (pixels[3] == 7).all()


@pytest.mark.parametrize("name", ["turned.jpg", "turned.png", "turned.tif"])
def test_exif_rotation_is_undone(name):
    lying = np.zeros((16, 32), np.uint8)
    lying[:, :16] = 255
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(lying).save(name, exif=exif)
    upright = cached(name).pixels[0, :, :, 0]
    assert upright.shape == (32, 16)
    assert upright[:16].min() > 240 > 15 > upright[16:].max()


def test_size_and_channels():
    write_image("a.png", size=(1280, 100))
    assert cached("a.png").shape == (1, 640, 50)
    assert cached("a.png", size=(5, 7), channels=3).pixels.shape == (1, 5, 7, 3)


def test_a_changed_image_is_noticed_and_a_touched_one_is_the_same_data():
    path = write_image("a.bmp", 1)
    first, stat = cached(path), path.stat()
    assert cached(path).path == first.path
    os.utime(path, (1, 1))
    assert cached(path).sha256 == first.sha256
    write_image(path, 2)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert cached(path).pixels.max() == 2
    assert cached(path).sha256 != first.sha256


def test_all_unreadable_images_are_named_and_nothing_is_cached():
    for name in ("a.png", "b.png", "c.png"):
        write_image(name, size=(64, 64))
    for name in ("a.png", "c.png"):
        os.truncate(name, 200)
    with pytest.raises(InputError, match=r"a\.png.*truncated.*c\.png"):
        cached("a.png", "b.png", "c.png")
    assert [path.suffix for path in Path("cache").iterdir()] in ([], [".lock"])


def test_a_truncated_cache_is_rebuilt():
    os.truncate(cached(write_image("a.png", 9)).path, 10)
    assert (cached("a.png").pixels == 9).all()


def test_of_twenty_readers_on_a_cold_cache_one_builds_it():
    array, builds, start = (
        np.arange(240, dtype=np.uint8).reshape(15, 4, 4),
        [],
        threading.Barrier(20),
    )

    def read(_):
        images = ArrayImages(lambda: builds.append(1) or [array], 15, "the same")
        start.wait()
        return open_cache(images, Path("cache"), None, None).pixels.tobytes()

    with ThreadPoolExecutor(20) as pool:
        assert set(pool.map(read, range(20))) == {array.tobytes()}
    assert builds == [1]


def test_workers_are_sent_the_path_and_not_the_pixels():
    cache = cached(write_image("a.png", size=(200, 200)))
    assert cache.pixels.size == 40_000
    assert len(pickle.dumps(cache)) < 1000
