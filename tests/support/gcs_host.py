"""A torch program with forked workers: `python gcs_host.py CONFIGURATION_AS_JSON`. It prints one line of JSON."""

import gc
import json
import sys

import gcs_emulator
from torch.utils.data import DataLoader

from oneshape import Pipeline
from oneshape.core.errors import ConfigError


def main(config):
    gcs_emulator.hurry()
    pipe = Pipeline.from_config(config)

    def rows(loader):
        return [batch["input_ids"].tolist() for batch in loader]

    def forked(dataset):
        # Collecting what a worker has inherited is one of the ways in which it can hang.
        keys = {"multiprocessing_context": "fork", "worker_init_fn": lambda _: gc.collect(), "timeout": 60}
        return DataLoader(dataset, None, num_workers=2, collate_fn=lambda item: item, **keys)

    class PreparesAnother:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            try:
                return len(Pipeline.from_config(config | {"collator": {"length": 50}}))
            except ConfigError as error:
                return str(error)

    found = {"forked": rows(forked(pipe)), "prepared": list(forked(PreparesAnother()))}
    print(json.dumps(found | {"parent": rows(pipe)}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
