"""What the rig builds, kept in nnjit's disk cache under keys of its own."""

import ctypes
import functools
import pickle
import platform
import subprocess
import tempfile
import zlib
from pathlib import Path

from nnjit.backends import cache
from nnjit.backends.fingerprint import fingerprint

SOURCES = Path(__file__).with_name("native")


@functools.cache
def source_hash(*names):
    """Part of a key: changes when one of these files of the rig does."""
    return fingerprint([Path(__file__).with_name(name).read_text() for name in names])


def kept(key, build, unless=lambda built: False):
    """What `build` returns, from disk if possible. It is left out of the cache's count of kernels."""
    if content := cache.load(f"rig-{key}"):
        cache.statistics["loaded"] -= 1
        return pickle.loads(zlib.decompress(content))
    built = build()
    if not unless(built):
        cache.store(f"rig-{key}", zlib.compress(pickle.dumps(built), level=1))
    return built


@functools.cache
def shared_library(name, *sources):
    """Build and load a library. From then on, whoever asks the loader for `name` gets this one."""
    flags = ["-O2", "-shared", "-fPIC", "-fno-strict-aliasing", "-Wl,-Bsymbolic", f"-Wl,-soname,{name}"]
    texts = [path.read_text() for path in sorted(SOURCES.glob("*.[ch]"))]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, name)

        def build():
            files = [SOURCES / source for source in sources]
            subprocess.run(["cc", *flags, *files, "-o", library, "-Wl,--no-as-needed", "-lm"], check=True)
            return library.read_bytes()

        library.write_bytes(kept(fingerprint(flags, texts, platform.machine(), platform.libc_ver()), build))
        return ctypes.CDLL(str(library))
