import json
import os
import pickle
from pathlib import Path

import pytest
import toys
from support import cached, fit, tiny_data, write_folders, write_image

from fl_lightning import InputError
from fl_lightning.data import IID, ImageFolder
from fl_lightning.runtime.forking import start_process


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


def test_an_unreadable_image_is_tried_again(monkeypatch):
    for name in ("a.png", "b.png", "c.png"):
        write_image(name, ord(name[0]))
    opened = Path.open

    def failing(path, *arguments, **settings):
        if path.name == "b.png":
            raise OSError(5, "Input/output error")
        return opened(path, *arguments, **settings)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", failing)
        cache = cached("a.png", "b.png", "c.png")
    assert cache.unreadable == {1: "Input/output error"}
    assert cache.pixels[:, 0, 0, 0].tobytes() == b"ac"
    assert cached("a.png", "b.png", "c.png").pixels[:, 0, 0, 0].tobytes() == b"abc"


def test_a_newer_cache_is_refused():
    index = cached(write_image("a.png")).path.with_suffix(".json")
    index.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match=r"format version 99.*upgrade"):
        cached("a.png")


def test_a_truncated_cache_is_rebuilt():
    os.truncate(cached(write_image("a.png", 9)).path, 10)
    assert (cached("a.png").pixels == 9).all()


def test_of_twenty_processes_on_a_cold_cache_one_builds_it(tmp_path):
    readers = [start_process(toys.read_cold_cache, tmp_path, number, 20) for number in range(20)]
    for reader in readers:
        reader.join(120)
    assert [reader.exitcode for reader in readers] == [0] * 20
    assert len(list(tmp_path.glob("built-*"))) == 1
    assert [path.read_bytes() for path in tmp_path.glob("read-*")] == [bytes(range(240))] * 20


def test_a_kill_while_the_cache_is_built(tmp_path, without_figures):
    write_folders("set", "01", count=20)
    data = tiny_data(source=ImageFolder("set"), partition=IID(2), cache_dir="cache")
    victim = start_process(toys.die_while_decoding, data)
    victim.join(120)
    assert victim.exitcode == -9
    assert [path.stat().st_size for path in Path("cache").glob(".*.partial")] != []
    fresh = tiny_data(source=ImageFolder("set"), partition=IID(2), cache_dir="fresh")
    assert fit("a", data=data)["weights_sha256"] == fit("b", data=fresh)["weights_sha256"]
    assert not list(Path("cache").glob(".*.partial"))


def test_workers_are_sent_the_path_and_not_the_pixels():
    cache = cached(write_image("a.png", size=(200, 200)))
    assert cache.pixels.size == 40_000
    assert len(pickle.dumps(cache)) < 1000
