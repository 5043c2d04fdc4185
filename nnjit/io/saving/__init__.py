"""Models as data: a JSON description and named arrays, in one safetensors file. See docs/saving.md."""

from nnjit.io.saving.decode import by_name
from nnjit.io.saving.file import read, write
from nnjit.io.saving.snapshot import Snapshot, blamed_on, pack, unpack

__all__ = ["Snapshot", "blamed_on", "by_name", "pack", "read", "unpack", "write"]
