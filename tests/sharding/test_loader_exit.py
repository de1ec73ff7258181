import subprocess
import sys

PROGRAM = """
import jax, oneshape
from oneshape.sharding.jax import JaxLoader

collator = oneshape.collators.get("causal_lm", length=8)
pipe = oneshape.Pipeline.from_source([{"input_ids": [1] * 8}] * 99, collator, batch_size=1)
mesh = jax.make_mesh((1,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
ways = [{}, {"thread_count": 3}, {"prefetch": 0}, {"worker_count": 1}]
loops = [iter(JaxLoader(pipe, mesh, jax.sharding.PartitionSpec("data"), **way)) for way in ways]
print(len([next(loop) for loop in loops]))
raise SystemExit(3)
"""


def test_a_script_may_end_in_the_middle_of_an_epoch():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (3, "4\n")
    assert "Traceback" not in result.stderr and "leaked" not in result.stderr, result.stderr
