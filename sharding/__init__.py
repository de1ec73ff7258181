"""Arrays to devices. `jax.py` and `xla.py` have the public names, from `loaders/`, `packed/` and `models/`."""

import os
import sys
from importlib.util import find_spec

_BARRIER = " --xla_tpu_use_enhanced_launch_barrier"


def leave_launch_barrier_off() -> None:
    """Where torch_xla is installed, turns off a flag of libtpu with which it hangs, unless the user has set it.

    torch_xla and jax each set the flag, to opposite values, if they find it unset. Grain imports jax.
    """
    if find_spec("torch_xla"):
        flags = os.environ.get("LIBTPU_INIT_ARGS", "")
        if "jax" in sys.modules:
            flags = flags.replace(f"{_BARRIER}=true", "")
        if _BARRIER.lstrip(" -") not in flags:
            os.environ["LIBTPU_INIT_ARGS"] = f"{flags}{_BARRIER}=false"
