"""What hosts compare before they train, and how they report a difference.

A loader compares through the job's key-value store, where it need not wait for a host that never comes.
`check_hosts_agree` does wait, and each framework supplies its collective.
"""

import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from oneshape.core.errors import ConfigError
from oneshape.sharding.loaders.progress import BatchSource

# Every host must send an array of one size, whatever its pipeline.
RECORD_BYTES = 8192
# Stands for the end of a run that has none.
_FAR_STEP = 2**31

WAIT_SECONDS = 30
"""How long a loader waits for the other hosts. One that comes later still finds what this one has left."""

Facts = dict[str, dict[str, str]]


class Board(Protocol):
    """A key-value store that all hosts of a job reach. No method waits for a key."""

    def write(self, folder: str, name: str, text: str) -> None:
        """Sets or replaces one value."""

    def read(self, folder: str, names: Sequence[str]) -> list[str] | None:
        """These values, or None if any is missing."""


def pipeline_facts(pipe: BatchSource, now: Mapping[str, Any], steps: int) -> Facts:
    """All that decides a host's batches from the position `now`, by topic. Paths are left out, as they may differ."""
    # A position names only the sources that have been drawn from, so the last one says the most about them.
    last = pipe.position(min(len(pipe), _FAR_STEP))
    sources = {
        f"source {number} {key}": value
        for number, source in enumerate(last["sources"])
        for key, value in (source["identity"] | {"rows in all": source["rows"]}).items()
    }
    run = {"steps": steps, "current step": now["step"], "rows consumed": now["rows"]}
    # After a change, the rows ahead depend on the position as much as on the configuration.
    run["skips"] = last["skipped"]
    run |= {"current position": digest(_placeless(now)), "last position": digest(_placeless(last))}
    arrays = {key: shape(array) for key, array in pipe.spec.items()}
    topics = {"run": run, "options": last["options"], "sources": sources, "arrays": arrays}
    return {topic: {name: brief(value) for name, value in facts.items()} for topic, facts in topics.items()}


def _placeless(value: Any) -> Any:
    """A position without the names of its sources and what made their examples, in which paths may stand."""
    if isinstance(value, Mapping):
        return {key: _placeless(item) for key, item in value.items() if key not in ("name", "encoding", "over")}
    return list(map(_placeless, value)) if isinstance(value, list) else value


def compare_on(board: Board, me: int, hosts: Sequence[int], facts: Facts, kind: str, share: str | None = None) -> None:
    """Raises if another host has begun to read with other facts, or if all have the same `share` of the data.

    The hosts meet in numbered rounds. One that has waited in vain leaves its entry, and replaces it at its next
    loader. So a loader that only some hosts make does not put them out of step with the others.
    """
    job, names, mark = digest(list(hosts)), list(map(str, hosts)), digest(facts)
    [number] = board.read(f"{job}/rounds", [str(me)]) or ["0"]
    if board.read(f"{job}/{number}", ["closed"]):
        number = str(int(number) + 1)
        board.write(f"{job}/rounds", str(me), number)
    folder, left = f"{job}/{number}", json.dumps([mark, share, "left"])
    deadline = time.monotonic() + (0 if board.read(folder, [str(me)]) == [left] else WAIT_SECONDS)
    board.write(f"facts/{mark}", "text", json.dumps(facts))
    board.write(folder, str(me), json.dumps([mark, share, "waiting"]))
    pause = 0.005
    while time.monotonic() < deadline:
        found = board.read(folder, names)
        if found and all(other == mark or state == "waiting" for other, _, state in map(json.loads, found)):
            break
        time.sleep(pause := min(2 * pause, 1))
    else:
        found = [(board.read(folder, [name]) or ["null"])[0] for name in names]
    entries = {host: entry for host, text in zip(hosts, found, strict=True) if (entry := json.loads(text))}
    board.write(folder, *(("closed", "yes") if len(entries) == len(hosts) else (str(me), left)))
    if len(marks := {other for other, _, _ in entries.values()}) > 1:
        theirs = {other: json.loads((board.read(f"facts/{other}", ["text"]) or ["{}"])[0]) for other in marks}
        _require_same({host: theirs[other] for host, (other, _, _) in entries.items()}, kind)
    if share is not None and [other for _, other, _ in entries.values()] == [share] * len(hosts):
        raise ConfigError(
            f"all {len(hosts)} {kind}s would read the same data: each has {share}. Give each its own rank, or a "
            "DistributedSampler; or, if they are meant to share their rows, pass num_replicas=1."
        )


def require_agreement(records: np.ndarray, kind: str) -> None:
    """Raises unless the hosts' records, which `encode` made, hold the same facts. `kind` names a host."""
    _require_same(dict(enumerate(json.loads(record.tobytes()) for record in records.reshape(-1, RECORD_BYTES))), kind)


def _require_same(hosts: Mapping[int, Facts], kind: str) -> None:
    if differences := _differences(hosts, kind):
        raise ConfigError(
            f"the {kind}s would not read the same batches:\n"
            + "".join(f"  {difference}\n" for difference in differences)
            + "Give every host the same files, configuration, checkpoint and version of oneshape."
        )


def encode(facts: Facts) -> np.ndarray:
    """A host's facts as bytes of one fixed size. What is too long for that is replaced by its digest."""
    facts = dict(facts)
    while len(text := json.dumps(facts)) > RECORD_BYTES:
        longest = max(facts, key=lambda topic: len(json.dumps(facts[topic])))
        facts[longest] = {longest: digest(facts[longest])}
    return np.frombuffer(text.ljust(RECORD_BYTES).encode(), np.uint8)


def _differences(hosts: Mapping[int, Facts], kind: str = "host") -> list[str]:
    flat = {
        host: {(topic, name): value for topic in facts for name, value in facts[topic].items()}
        for host, facts in sorted(hosts.items())
    }
    lines = []
    for topic, name in dict.fromkeys(key for facts in flat.values() for key in facts):
        holders = defaultdict(list)
        for host, facts in flat.items():
            holders[facts.get((topic, name), "not set")].append(host)
        if len(holders) > 1:
            groups = sorted(holders.items(), key=lambda group: len(group[1]))
            lines.append(f"{name}: " + "; ".join(f"{value} on {_listed(kind, group)}" for value, group in groups))
    return lines


def _listed(kind: str, hosts: list[int]) -> str:
    more = f" and {len(hosts) - 8} more" if len(hosts) > 8 else ""
    return f"{kind}{'s' * (len(hosts) > 1)} {', '.join(map(str, hosts[:8]))}{more}"


def shape(array: Any) -> str:
    """An array's dtype and shape in a few characters."""
    return f"{array.dtype}{list(array.shape)}"


def brief(value: Any) -> str:
    """A JSON value as text of bounded length that still tells it from others."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    return text if len(text) <= 100 else f"{text[:60]}... ({digest(text)})"


def digest(value: Any) -> str:
    """A short digest of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
