"""Moves batches to a device. torch_xla's MpDeviceLoader is run so that it loses no error and leaves no thread."""

import traceback
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]


def to_device(
    batches: Generator[Tensors, None, None], device: torch.device, sharding: Mapping[str, Any] | None, prefetch: int
) -> Generator[Tensors, None, None]:
    """The batches on the device. On XLA, asking for one ends the step before it, as MpDeviceLoader does.

    Args:
        batches: Closed when this generator ends. On XLA they are read in MpDeviceLoader's thread.
        device: Any device.
        sharding: Under SPMD, a dict with the ShardingSpec of each key. It is read only once there is a batch.
        prefetch: How many batches to hold ready on an XLA device.
    """
    errors: list[BaseException] = []

    def guarded() -> Iterator[Tensors]:
        # MpDeviceLoader takes an error in its thread for the end of the epoch.
        try:
            yield from batches
        except BaseException as error:
            errors.append(error)

    running = ExitStack()
    running.callback(batches.close)
    # A finalizer also runs at exit, while modules are still whole. Later, stopping the threads would fail, and one
    # that is inside torch would abort the process.
    stop = weakref.finalize(guarded, running.close)
    try:
        if device.type == "xla":
            from torch_xla.distributed.parallel_loader import MpDeviceLoader

            # It waits for a device queue's worth of batches before it sends any, so that queue is kept short.
            loader = MpDeviceLoader(
                guarded(), device, input_sharding=sharding, loader_prefetch_size=1, device_prefetch_size=prefetch
            )
            on_device = iter(loader)
            running.callback(loader._parallel_loader.close)  # The only handle on the threads.
            yield from on_device
        else:
            for batch in guarded():
                yield {key: tensor.to(device) for key, tensor in batch.items()}
    finally:
        stop()
    if errors:
        # The frames hold the DataLoader's iterator, whose workers would live as long as the error does.
        traceback.clear_frames(errors[0].__traceback__)
        raise errors.pop()
