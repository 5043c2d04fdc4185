"""Files whose descriptions are wrong but whose checksums are right, and a process that loads and runs them."""

import faulthandler
import json
import random
import resource
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import nnjit as nj
from nnjit.io.saving.file import checksum
from tests.saving import sample

STRANGERS = [None, True, -1, 0, 1, 2**31, 2**63, 10**30, 0.5, -1e300, "", "x", [], [[]], [0], {}]


def cap_memory(room):
    """From now on the process can map only `room` more bytes."""
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + room, resource.RLIM_INFINITY))


def contents(path):
    with safe_open(path, "np") as file:
        return file.metadata()["nnjit.model"], load_file(path)


def forge(path, description, arrays):
    metadata = {"nnjit.format": "1", "nnjit.model": description, "nnjit.sha256": checksum(description, arrays)}
    save_file(arrays, path, metadata)


def places(part, role=""):
    """Each (container, key, role) within some JSON. Entries of one role can stand in for each other."""
    if isinstance(part, dict | list):
        for key in part if isinstance(part, dict) else range(len(part)):
            own = role + "[]" if isinstance(part, list) else f"{_kind(part, role)}.{key}"
            yield part, key, own
            yield from places(part[key], own)


def _kind(part, role):
    """A node is of its op's kind, and fields are of their owner's."""
    return part["op"]["type"] if "op" in part else part.get("type", role)


def mutated(description, chance):
    """The description with one change, and what that was. Every role is as likely, so rare settings get their turn."""
    parts, by_role = json.loads(description), {}
    for container, key, role in places(parts):
        by_role.setdefault(role, []).append((container, key))
    role = chance.choice(list(by_role))
    (container, key), (other, other_key) = chance.choices(by_role[role], k=2)
    old = container[key]
    likely = [json.loads(json.dumps(other[other_key]))]
    if isinstance(old, int):
        likely = [not old] if isinstance(old, bool) else [*likely, old + 1, old - 1, -old, 2 * old + 3, old + 1000]
    elif isinstance(old, list):
        likely += [old[1:], old[::-1], old + old[-1:]]
    container[key] = chance.choice(likely if chance.random() < 0.7 else STRANGERS)
    return json.dumps(parts), f"{role}: {old!r:.80} -> {container[key]!r:.80}"


def outcome(path, device, batch):
    """A stray index that does not crash still shows, as an answer that is not the reference's."""
    try:
        model = nj.load(path, device=device, functions=sample.FUNCTIONS)
    except (nj.FormatError, nj.DeviceError) as error:
        if str(path) not in str(error):
            raise
        return "refused"
    try:
        model.summary()
        answer = model.predict(batch[0])
        if device != "reference":
            expected = nj.load(path, device="reference", functions=sample.FUNCTIONS).predict(batch[0])
            np.testing.assert_allclose(*(np.concatenate(y, axis=None) for y in (answer, expected)), 1e-2, 1e-3)
        model.train_step(*batch)
        model.evaluate(*batch)
    except nj.NnjitError:
        return "stopped"
    return "ran"


def fuzz(original, path, device, batch, seeds):
    """Prints how often each outcome came. A crash or a hang ends the process, whose last line names the case."""
    warnings.simplefilter("ignore")
    faulthandler.enable()
    assert outcome(original, device, batch) == "ran"
    cap_memory(2**30)
    (description, arrays), outcomes, failures = contents(original), Counter(), []
    for seed in seeds:
        changed, change = mutated(description, random.Random(seed))
        print(seed, change, flush=True)
        faulthandler.dump_traceback_later(120, exit=True)
        forge(path, changed, arrays)
        try:
            outcomes[outcome(path, device, batch)] += 1
        except Exception:
            failures.append(f"Seed {seed}, {change}\n{traceback.format_exc(-2)}")
    assert not failures, "\n".join(failures)
    print(json.dumps(outcomes))
