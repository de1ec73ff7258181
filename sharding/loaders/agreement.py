"""What hosts compare before they train, and how they report a difference. Each framework supplies the collective."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from oneshape.core.errors import ConfigError
from oneshape.sharding.loaders.progress import BatchSource

# Every host must send an array of one size, whatever its pipeline.
RECORD_BYTES = 8192
# Stands for the end of a run that has none.
_FAR_STEP = 2**31

Facts = dict[str, dict[str, str]]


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
    courses = [source.get("course") for source in now["sources"]]
    run["changes so far"] = digest([now["steering"], courses]) if "steering" in now else "none"
    run["skips"] = last.get("steering", {}).get("skipped", [])
    arrays = {key: shape(array) for key, array in pipe.spec.items()}
    topics = {"run": run, "options": last["options"], "sources": sources, "arrays": arrays}
    return {topic: {name: brief(value) for name, value in facts.items()} for topic, facts in topics.items()}


def require_agreement(records: np.ndarray, kind: str) -> None:
    """Raises unless the hosts' records, which `encode` made, hold the same facts. `kind` names a host."""
    hosts = {host: json.loads(record.tobytes()) for host, record in enumerate(records.reshape(-1, RECORD_BYTES))}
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
