import dataclasses
import gzip
import hashlib
import struct
import sys
import threading
import tracemalloc
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from nnjit import datasets
from nnjit.datasets import bundled, idx, published
from nnjit.errors import DataError, FormatError

DEBIAN_FOLDER = published.FASHION_MNIST.system_folder
needs_debian = pytest.mark.skipif(not DEBIAN_FOLDER.is_dir(), reason="needs Debian's dataset-fashion-mnist package")


def encode(values):
    return bytes([0, 0, 8, values.ndim]) + struct.pack(f">{values.ndim}I", *values.shape) + values.tobytes()


def flip(content, bit):
    flipped = bytearray(content)
    flipped[bit // 8] ^= 1 << bit % 8
    return bytes(flipped)


# A miniature data set under MNIST's file names.
ARRAYS = [
    np.arange(0, 256, 5, dtype=np.uint8)[4:].reshape(4, 3, 4),
    np.array([3, 1, 4, 1], np.uint8),
    np.arange(24, dtype=np.uint8).reshape(2, 3, 4),
    np.array([5, 9], np.uint8),
]
CONTENTS = {name: encode(values) for name, values in zip(published.SHAPES, ARRAYS, strict=True)}
FILES = tuple(
    idx.IdxFile(name, values.shape, hashlib.sha256(CONTENTS[name]).hexdigest())
    for name, values in zip(CONTENTS, ARRAYS, strict=True)
)
IMAGES = FILES[0]
PLAIN = CONTENTS[IMAGES.name]
GZIPPED = gzip.compress(PLAIN, mtime=0)


def assert_is_the_miniature(data):
    for (x, y), pixels, labels in zip(data, ARRAYS[::2], ARRAYS[1::2], strict=True):
        np.testing.assert_array_equal(x, (pixels[:, None] / 255).astype(np.float32), strict=True)
        np.testing.assert_array_equal(y, labels.astype(np.int64), strict=True)


def assert_is_ready_to_train(x, y, shape):
    assert (x.shape, x.dtype, y.shape, y.dtype) == (shape, np.float32, shape[:1], np.int64)
    assert (x.min(), x.max()) == (0, 1)
    assert all(array.flags.c_contiguous and array.flags.writeable for array in (x, y))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, and no mirrors, so that no test can reach a real one."""
    for name in ("MNIST", "FASHION_MNIST"):
        monkeypatch.setattr(published, name, dataclasses.replace(getattr(published, name), mirrors=()))
    monkeypatch.setenv("NNJIT_DATA_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "mnist"


@pytest.fixture
def miniature(cache, monkeypatch):
    """Makes `mnist()` load the miniature from the given places."""

    def install(*mirrors, system_folder=None):
        monkeypatch.setattr(published, "MNIST", published.Publication("mnist", FILES, mirrors, system_folder))

    install()
    return install


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "idx").mkdir()
    for name, content in CONTENTS.items():
        (tmp_path / "idx" / name).write_bytes(content)
    return tmp_path / "idx"


class Mirror(BaseHTTPRequestHandler):
    """Serves the miniature. The first part of the path chooses a way to fail."""

    def do_GET(self):
        self.server.requests.append(self.path)
        _, behaviour, name = self.path.split("/")
        content = CONTENTS[name.removesuffix(".gz")]
        body = {
            "damaged": gzip.compress(flip(content, 8 * len(content) - 1)),
            "portal": b"<html>Please sign in</html>",
            "oversized": bytes(70_000),
        }.get(behaviour, gzip.compress(content))
        self.send_response(404 if behaviour == "missing" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:-9] if behaviour == "dropped" else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        yield server
        server.shutdown()
        thread.join()


class TestDigits:
    def test_are_the_uci_test_set(self):
        train, test = datasets.digits()
        assert_is_ready_to_train(*train, (1442, 1, 8, 8))
        assert_is_ready_to_train(*test, (355, 1, 8, 8))
        x, y = (np.concatenate(parts) for parts in zip(train, test, strict=True))
        assert np.bincount(y).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
        assert (16 * x).sum() == 561_718
        assert (16 * x[0, 0, 0]).tolist() == [0, 0, 5, 13, 9, 1, 0, 0]

    def test_hold_out_a_fifth_of_each_class_and_share_no_image(self):
        (x_train, y_train), (x_test, y_test) = datasets.digits()
        held_out = np.bincount(y_test)
        np.testing.assert_array_equal(held_out, (np.bincount(y_train) + held_out) // 5)
        assert not {image.tobytes() for image in x_train} & {image.tobytes() for image in x_test}

    def test_labels_belong_to_their_images(self):
        (x_train, y_train), (x_test, y_test) = datasets.digits()
        nearest = [np.square(x_train - image).sum(axis=(1, 2, 3)).argmin() for image in x_test]
        assert np.mean(y_train[nearest] == y_test) > 0.97

    def test_ship_with_their_credit(self):
        notice = (bundled.FOLDER / "NOTICE.txt").read_text()
        assert "Alpaydin" in notice
        assert "CC BY 4.0" in notice


@needs_debian
class TestDebianCopy:
    def test_is_found_and_passes_its_checksums(self):
        for (x, y), rows in zip(datasets.fashion_mnist(), (60_000, 10_000), strict=True):
            assert_is_ready_to_train(x, y, (rows, 1, 28, 28))
            assert np.bincount(y).tolist() == [rows // 10] * 10

    def test_is_not_taken_for_mnist(self):
        with pytest.raises(FormatError, match="another data set"):
            datasets.mnist(root=DEBIAN_FOLDER)


@pytest.mark.usefixtures("miniature")
class TestRoot:
    @pytest.mark.parametrize("suffix", ["", ".gz"])
    @pytest.mark.parametrize("pack", [bytes, gzip.compress])
    def test_files_may_be_gzipped_whatever_their_name(self, tmp_path, suffix, pack):
        for name, content in CONTENTS.items():
            (tmp_path / f"{name}{suffix}").write_bytes(pack(content))
        assert_is_the_miniature(datasets.mnist(root=str(tmp_path)))

    def test_a_missing_file_is_named_and_not_sought_elsewhere(self, miniature, folder, server, tmp_path):
        miniature(f"{server.url}/good", system_folder=folder)
        with pytest.raises(DataError, match=f"root=.*typo.*{IMAGES.name}"):
            datasets.mnist(root=tmp_path / "typo")
        assert server.requests == []

    def test_must_be_a_path(self):
        with pytest.raises(DataError, match=r"root must be .* got True"):
            datasets.mnist(True)


class TestDownload:
    def test_happens_once(self, miniature, server, cache, monkeypatch):
        miniature(f"{server.url}/good")
        assert_is_the_miniature(datasets.mnist())
        monkeypatch.setitem(sys.modules, "pooch", None)
        assert_is_the_miniature(datasets.mnist())
        assert server.requests == [f"/good/{name}.gz" for name in CONTENTS]
        assert {path.name for path in cache.iterdir()} == {f"{name}.gz" for name in CONTENTS}

    def test_yields_to_a_system_copy(self, miniature, server, folder):
        miniature(f"{server.url}/good", system_folder=folder)
        assert_is_the_miniature(datasets.mnist())
        assert server.requests == []

    def test_replaces_a_damaged_copy_in_the_cache(self, miniature, server, cache):
        miniature(f"{server.url}/good")
        datasets.mnist()
        (cache / f"{IMAGES.name}.gz").write_bytes(GZIPPED[:20])
        assert_is_the_miniature(datasets.mnist())
        assert server.requests[4:] == [f"/good/{IMAGES.name}.gz"]
        assert gzip.decompress((cache / f"{IMAGES.name}.gz").read_bytes()) == PLAIN

    @pytest.mark.parametrize(
        ("behaviour", "cause"),
        [
            ("missing", "404"),
            ("dropped", "IncompleteRead|cut off"),
            ("damaged", "SHA-256"),
            ("portal", "not an IDX file"),
            ("oversized", "too much"),
        ],
    )
    def test_a_bad_mirror_is_reported_or_passed_over(self, miniature, server, cache, behaviour, cause):
        miniature(f"{server.url}/{behaviour}")
        with pytest.raises(DataError, match=f"/{behaviour}/{IMAGES.name}.gz: .*({cause})"):
            datasets.mnist()
        assert not cache.exists()
        miniature(f"{server.url}/{behaviour}", f"{server.url}/good")
        assert_is_the_miniature(datasets.mnist())

    def test_without_pooch_gives_a_one_line_hint(self, miniature, server, monkeypatch):
        miniature(f"{server.url}/good")
        monkeypatch.setitem(sys.modules, "pooch", None)
        with pytest.raises(DataError, match=r"\A.*pip install pooch.*\Z"):
            datasets.mnist()

    def test_an_unwritable_cache_names_the_setting(self, miniature, server, cache):
        miniature(f"{server.url}/good")
        cache.parent.write_text("a file where the folder should be")
        with pytest.raises(DataError, match="NNJIT_DATA_DIR"):
            datasets.mnist()


BAD_CONTENTS = {
    "empty": (b"", "is empty"),
    "cut in the header": (PLAIN[:6], "cut off after 6 of 64 bytes"),
    "cut in the values": (PLAIN[:-1], "cut off after 63 of 64 bytes"),
    "over-long": (PLAIN + b"\0", "longer than the 64 bytes"),
    "bit-flipped": (flip(PLAIN, 300), "damaged"),
    "foreign": (b"\x89PNG\r\n\x1a\n" + bytes(56), "not an IDX file"),
    "floats": (b"\0\0\x0d" + PLAIN[3:], "not an IDX file of unsigned bytes"),
    "labels for images": (encode(np.zeros(56, np.uint8)), "rank 1"),
    "huge sizes": (PLAIN[:4] + b"\xff" * 12 + PLAIN[16:], "declares shape .4294967295, "),
}


class TestIdxReader:
    @pytest.fixture
    def read(self, tmp_path):
        """Reads bytes as the miniature's training images; a refusal must name the path."""
        path = tmp_path / "images"

        def read(content):
            path.write_bytes(content)
            try:
                return idx.read(path, IMAGES)
            except FormatError as error:
                if str(path) not in str(error):
                    pytest.fail(f"the path is missing from: {error}")
                raise

        return read

    @pytest.mark.parametrize("pack", [bytes, gzip.compress])
    @pytest.mark.parametrize(("content", "cause"), BAD_CONTENTS.values(), ids=BAD_CONTENTS)
    def test_names_the_cause(self, read, pack, content, cause):
        with pytest.raises(FormatError, match=cause):
            read(pack(content))

    @pytest.mark.parametrize(
        "content", [flip(GZIPPED, 8 * len(GZIPPED) - 40), GZIPPED + b"junk"], ids=["checksum", "tail"]
    )
    def test_refuses_a_damaged_gzip_stream(self, read, content):
        with pytest.raises(FormatError, match="gzip stream is damaged"):
            read(content)

    @pytest.mark.parametrize("content", [PLAIN, GZIPPED], ids=["plain", "gzipped"])
    def test_refuses_a_cut_anywhere(self, read, content):
        for length in range(2, len(content)):
            with pytest.raises(FormatError, match="cut off"):
                read(content[:length])

    def test_refuses_every_flipped_bit(self, read):
        for bit in range(8 * len(PLAIN)):
            with pytest.raises(FormatError):
                read(flip(PLAIN, bit))

    def test_does_not_unpack_a_gzip_bomb(self, read):
        bomb = GZIPPED + gzip.compress(bytes(1 << 22)) * 256  # A gibibyte.
        tracemalloc.start()
        try:
            with pytest.raises(FormatError, match="longer than"):
                read(bomb)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < 1 << 20

    @pytest.mark.parametrize("content", [PLAIN, GZIPPED], ids=["plain", "gzipped"])
    def test_fuzzed_files_are_refused_or_read_exactly(self, read, content):
        rng = np.random.default_rng(0)
        refused = 0
        for _ in range(1000):
            mutant = bytearray(content)
            for _ in range(rng.integers(1, 4)):
                start, removed, inserted = rng.integers([len(mutant) + 1, 4, 4])
                mutant[start : start + removed] = rng.bytes(inserted)
            try:
                # Some bytes of a gzip header, such as its time stamp, do not matter.
                np.testing.assert_array_equal(read(mutant), ARRAYS[0])
            except FormatError:
                refused += 1
        assert refused > 900
