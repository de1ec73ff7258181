"""The masks and losses of packed rows, written once. `on_jax.py` and `on_torch.py` supply their operations."""
