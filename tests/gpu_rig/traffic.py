"""What a kernel's accesses would cost a card's memory, by the rules in the CUDA C++ Programming Guide.

A *request* is one instruction's accesses by the lanes of a warp. The emulator runs lanes one by one, so a request is
taken to be each lane's n-th use of an instruction since the last barrier. That is exact unless some lanes skip an
access in one round of a loop and make it in a later one.
"""

import collections
import ctypes
from functools import partial

import numpy as np

ACCESS = np.dtype(
    [("address", "i8"), ("instruction", "i8")]
    + [(name, "u4") for name in ("interval", "thread", "bytes", "is_shared", "site", "is_store")]
)
WARP, BANKS, WORD, SECTOR = 32, 32, 4, 32


def taken_from(library):
    """The accesses since the last call."""
    length = ctypes.c_uint64.in_dll(library, "emu_trace_length")
    log = ctypes.string_at(ctypes.c_void_p.in_dll(library, "emu_trace").value, length.value * ACCESS.itemsize)
    length.value = 0
    return np.frombuffer(log, ACCESS)


def by_line(accesses, sites):
    """A `Counter` for each line of Python, with:

    shared requests, conflicts: a conflict is a pass through the banks beyond those that the width of the access needs.
    load requests, load sectors, fewest load sectors, and the same for stores: of global memory. The fewest sectors are
        those that the same bytes would take if they lay together.
    """
    costs = collections.defaultdict(collections.Counter)
    is_shared, is_store = accesses["is_shared"] != 0, accesses["is_store"] != 0
    for is_of_kind, cost in (
        (is_shared, _in_banks),
        (~is_shared & ~is_store, partial(_in_sectors, "load")),
        (~is_shared & is_store, partial(_in_sectors, "store")),
    ):
        for site in np.unique(accesses["site"][is_of_kind]):
            own = accesses[is_of_kind & (accesses["site"] == site)]
            costs[sites[site]].update(cost(own, _requests(own)))
    return costs


def _numbered(*columns):
    """A number from 0 for each distinct row."""
    numbers = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        values, inverse = np.unique(column, return_inverse=True)
        numbers = np.unique(numbers * len(values) + inverse, return_inverse=True)[1]
    return numbers


def _requests(accesses):
    where = accesses["interval"], accesses["instruction"]
    uses = _numbered(*where, accesses["thread"])
    order = np.argsort(uses, kind="stable")
    rounds = np.empty_like(uses)
    rounds[order] = np.arange(len(uses)) - np.searchsorted(uses[order], uses[order])
    return _numbered(*where, accesses["thread"] // WARP, rounds)


def _first_of_each(*columns):
    return np.unique(_numbered(*columns), return_index=True)[1]


def _in_banks(accesses, requests):
    """A pass serves 128 bytes, so wide accesses go a half or a quarter of the warp at a time. Equal words are one."""
    phases = _numbered(requests, accesses["thread"] % WARP * np.maximum(accesses["bytes"], WORD) // (BANKS * WORD))
    words = accesses["address"] // WORD  # the first of each access, whose alignment makes the others conflict alike
    distinct = _first_of_each(phases, words)
    crowds = np.zeros((phases.max() + 1, BANKS), np.int64)
    np.add.at(crowds, (phases[distinct], words[distinct] % BANKS), 1)
    return {"shared requests": int(requests.max() + 1), "conflicts": int((crowds.max(1) - 1).sum())}


def _in_sectors(kind, accesses, requests):
    distinct = _first_of_each(requests, accesses["address"])
    wanted_bytes = np.bincount(requests[distinct], accesses["bytes"][distinct])
    return {
        f"{kind} requests": len(wanted_bytes),
        f"{kind} sectors": len(_first_of_each(requests, accesses["address"] // SECTOR)),
        f"fewest {kind} sectors": int(np.ceil(wanted_bytes / SECTOR).sum()),
    }
