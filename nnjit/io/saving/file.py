"""The safetensors file: its metadata, its checksum, and writing it whole or not at all."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from nnjit.backends import host_memory
from nnjit.errors import FormatError
from nnjit.graph import Node
from nnjit.io.saving import limits
from nnjit.io.saving.snapshot import Snapshot, blamed_on, pack, unpack
from nnjit.io.saving.tensors import LENGTH_BYTES, decoded, file_parts
from nnjit.support.files import write_atomically
from nnjit.support.interruptions import delays_fork, fork_delayed

FORMAT = 2
FORMATS = range(1, FORMAT + 1)  # those that `load` can read
PARSED_BYTES = 32  # the most that a byte of JSON becomes

Kind: TypeAlias = Literal["model", "state"]
READERS = {
    "model": "a model; open it with `nj.load`",
    "state": "a function's state; give it to that function's `load_state`",
}


_note: ContextVar[str | None] = ContextVar("note", default=None)


@contextmanager
def noting(note: str | None) -> Iterator[None]:
    """The files that are written inside carry `note`, for `note_in` to read."""
    token = _note.set(note)
    try:
        yield
    finally:
        _note.reset(token)


def checksum(description: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(description.encode())
    for name in sorted(arrays):
        array = arrays[name]
        digest.update(f"\0{name}\0{array.dtype.name}\0{','.join(map(str, array.shape))}\0".encode())
        digest.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write(path: str | os.PathLike[str], snapshot: Snapshot) -> None:
    description, arrays, _ = pack(snapshot)
    write_contents(path, "model", description, arrays, snapshot.network.all_nodes())


def require_savable(path: str | os.PathLike[str], snapshot: Snapshot) -> None:
    description, arrays, _ = pack(snapshot)
    checked_parts(path, "model", description, arrays, snapshot.network.all_nodes())


def read(path: str | os.PathLike[str], functions: Mapping[str, Any]) -> Snapshot:
    return unpack(*read_contents(path, "model"), functions, os.fspath(path))


@delays_fork
def write_contents(
    path: str | os.PathLike[str],
    kind: Kind,
    description: str,
    arrays: Mapping[str, np.ndarray],
    nodes: Iterable[Node] = (),
) -> None:
    write_atomically(path, *checked_parts(path, kind, description, arrays, nodes))


def checked_parts(
    path: str | os.PathLike[str], kind: Kind, description: str, arrays: Mapping[str, np.ndarray], nodes: Iterable[Node]
) -> list[memoryview]:
    """The file's bytes. Raises for one that could not be loaded, which must not replace one that can."""
    metadata = {
        "nnjit.format": str(FORMAT),
        f"nnjit.{kind}": description,
        "nnjit.sha256": checksum(description, arrays),
        **({"nnjit.note": note} if (note := _note.get()) else {}),
    }
    try:
        parts = file_parts(arrays, metadata)
        limits.require_within(limits.HEADER_BYTES, len(parts[0]) - LENGTH_BYTES, "bytes of header")
        limits.check_description(description)
        limits.check_arrays(nodes)
    except FormatError as error:
        raise FormatError(f"The {kind} cannot be saved to {os.fspath(path)}: {error}. Use `state_dict()`.") from None
    return parts


def read_contents(path: str | os.PathLike[str], kind: Kind) -> tuple[str, dict[str, np.ndarray]]:
    """The description and the arrays, once they have matched their checksum."""
    name = os.fspath(path)
    with _opened(name) as file:
        metadata = file.metadata() or {}
        _check_format(name, metadata, kind)
        arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
    description = metadata.get(f"nnjit.{kind}", "")
    if checksum(description, arrays) != metadata.get("nnjit.sha256"):
        raise FormatError(f"{name} is damaged: its contents do not match its checksum.")
    with blamed_on(name):
        limits.check_description(description)
    return description, arrays


def read_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """All the arrays in a model's file, or in any other safetensors file."""
    with _opened(name := os.fspath(path)) as file:
        if "nnjit.format" in (file.metadata() or {}):
            return read_contents(path, "model")[1]
        from safetensors import deserialize

        tensors = deserialize(Path(name).read_bytes())
    with blamed_on(name, "weights"):
        return {key: decoded(key, **tensor) for key, tensor in tensors}


def note_in(path: str | os.PathLike[str]) -> str:
    with _opened(os.fspath(path)) as file:
        return (file.metadata() or {}).get("nnjit.note", "")


@contextmanager
def _opened(name: str) -> Iterator[Any]:
    with fork_delayed():
        from safetensors import SafetensorError, safe_open

        _check_outline(name)
        try:
            with safe_open(name, framework="np") as file:
                yield file
        except (SafetensorError, TypeError, AttributeError) as error:
            raise FormatError(f"{name} is cut off or damaged, or is not a safetensors file: {error}.") from None


def _header_bytes(content: bytes) -> int:
    return int.from_bytes(content[:LENGTH_BYTES], "little")


def _check_outline(name: str) -> None:
    """All that can be told from the file's size and its first bytes."""
    if Path(name).is_fifo():  # opening it would wait for a writer
        raise FormatError(f"{name} is a pipe, and a model is loaded from a file.")
    with Path(name).open("rb") as file:
        start, size = file.read(LENGTH_BYTES + 1), os.fstat(file.fileno()).st_size
    if not start:
        raise FormatError(f"{name} is empty.")
    if start[LENGTH_BYTES:] not in (b"{", b""):
        advice = " For PyTorch's, pass what `torch.load` gives to `load_state_dict`." * start.startswith(b"PK")
        raise FormatError(f"{name} is not a safetensors file: it starts with {start!r}.{advice}")
    if size <= LENGTH_BYTES or size < LENGTH_BYTES + _header_bytes(start):
        raise FormatError(f"{name} is cut off or damaged: it ends within its header, after {size:,} bytes.")
    with blamed_on(name):
        limits.require_within(limits.HEADER_BYTES, _header_bytes(start), "bytes of header")
    host_memory.require(2 * size + PARSED_BYTES * _header_bytes(start), f"Loading {name}")


def _check_format(name: str, metadata: Mapping[str, str], kind: Kind) -> None:
    if "nnjit.format" not in metadata:
        raise FormatError(
            f"{name} holds arrays, but no nnjit model. To use them as weights, build the net and call "
            "`model.load_state_dict(path)`."
        )
    if metadata["nnjit.format"] not in map(str, FORMATS):
        raise FormatError(
            f"{name} is in format {metadata['nnjit.format']}, and this version of nnjit reads up to format {FORMAT}. "
            "Upgrade nnjit."
        )
    for other, reader in READERS.items():
        if other != kind and f"nnjit.{other}" in metadata:
            raise FormatError(f"{name} holds {reader}.")
