"""Runs torch_xla's MpDeviceLoader so that it loses no error and leaves no thread."""

import traceback
import weakref
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]


def to_device(
    batches: Generator[Tensors, None, None], device: torch.device, sharding: Mapping[str, Any] | None, prefetch: int
) -> Generator[Tensors, None, None]:
    """The batches on the device. Asking for one ends the step before it, as MpDeviceLoader does.

    Args:
        batches: Read in MpDeviceLoader's thread, and closed when this generator ends.
        device: An XLA device.
        sharding: Under SPMD, a dict with the ShardingSpec of each key. It is read only once there is a batch.
        prefetch: How many batches to hold ready on the device.
    """
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    errors: list[BaseException] = []

    def guarded() -> Iterator[Tensors]:
        # MpDeviceLoader takes an error in its thread for the end of the epoch.
        try:
            yield from batches
        except BaseException as error:
            errors.append(error)

    # It also waits for a device queue's worth of batches before it sends any, so that queue is kept short.
    loader = MpDeviceLoader(
        guarded(), device, input_sharding=sharding, loader_prefetch_size=1, device_prefetch_size=prefetch
    )
    on_device = iter(loader)
    # The only handle on the threads. A finalizer also runs at exit, when a thread inside torch would abort the process.
    stop_threads = weakref.finalize(loader, loader._parallel_loader.close)
    try:
        yield from on_device
    finally:
        stop_threads()
        batches.close()
    if errors:
        # The frames hold the DataLoader's iterator, whose workers would live as long as the error does.
        traceback.clear_frames(errors[0].__traceback__)
        raise errors.pop()
