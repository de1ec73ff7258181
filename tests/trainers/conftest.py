import os

import jax

jax.config.update("jax_num_cpu_devices", 2)
# Compiling is most of these tests' time. The variable is for the processes that they start.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
