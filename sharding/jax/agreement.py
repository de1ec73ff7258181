"""The start-up check that all hosts are about to read the same batches."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from oneshape.collators.errors import ConfigError
from oneshape.sharding.jax.loader import JaxLoader
from oneshape.sharding.protocol import BatchSource

# Every host must send an array of one size, whatever its pipeline.
_RECORD_BYTES = 8192
# Stands for the end of a run that has none.
_FAR_STEP = 2**31

Facts = dict[str, dict[str, str]]


def check_hosts_agree(pipe_or_loader: BatchSource | JaxLoader) -> None:
    """Raises on every host unless all have the same data, plan, options, shapes, length and position.

    The error names the hosts that differ, and in what. A loader's mesh and partition spec are compared too. This is
    one collective, so every process must call it; the best place is after a checkpoint has been restored.
    """
    records = multihost_utils.process_allgather(_encode(jax.process_index(), _facts(pipe_or_loader)))
    hosts = dict(json.loads(record.tobytes()) for record in records.reshape(-1, _RECORD_BYTES))
    if differences := _differences(hosts):
        raise ConfigError(
            "the hosts would not read the same batches:\n"
            + "".join(f"  {difference}\n" for difference in differences)
            + "Give every host the same files, configuration, checkpoint and version of oneshape."
        )


def _facts(subject: BatchSource | JaxLoader) -> Facts:
    """All that decides a host's batches, by topic. Paths are left out, since each host may have its own."""
    if isinstance(subject, JaxLoader):
        pipe, now = subject.pipe, subject.state_dict()
        sharding = next(iter(subject.spec.values())).sharding
        arrays = {key: f"{_shape(array)} as {tuple(array.sharding.spec)}" for key, array in subject.spec.items()}
        arrays |= {"mesh": str(dict(sharding.mesh.shape)), "device order": _digest(sharding.mesh.device_ids.tolist())}
    else:
        pipe, now = subject, subject.position(0)
        arrays = {key: _shape(array) for key, array in subject.spec.items()}
    # A position names only the sources that have been drawn from, so the last one says the most about them.
    last = pipe.position(min(len(pipe), _FAR_STEP))
    sources = {
        f"source {number} {key}": value
        for number, source in enumerate(last["sources"])
        for key, value in (source["identity"] | {"rows in all": source["rows"]}).items()
    }
    run = {"steps": len(subject), "current step": now["step"], "rows consumed": now["rows"]}
    topics = {"run": run, "options": last["options"], "sources": sources, "arrays": arrays}
    return {topic: {name: _brief(value) for name, value in facts.items()} for topic, facts in topics.items()}


def _encode(host: int, facts: Facts) -> np.ndarray:
    facts = dict(facts)
    while len(text := json.dumps([host, facts])) > _RECORD_BYTES:
        longest = max(facts, key=lambda topic: len(json.dumps(facts[topic])))
        facts[longest] = {longest: _digest(facts[longest])}
    return np.frombuffer(text.ljust(_RECORD_BYTES).encode(), np.uint8)


def _differences(hosts: Mapping[int, Facts]) -> list[str]:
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
            lines.append(f"{name}: " + "; ".join(f"{value} on {_listed(group)}" for value, group in groups))
    return lines


def _listed(hosts: list[int]) -> str:
    more = f" and {len(hosts) - 8} more" if len(hosts) > 8 else ""
    return f"host{'s' * (len(hosts) > 1)} {', '.join(map(str, hosts[:8]))}{more}"


def _shape(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _brief(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    return text if len(text) <= 100 else f"{text[:60]}... ({_digest(text)})"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
