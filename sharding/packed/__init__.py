"""The masks and losses of packed rows. They are written once, and `on_jax.py` and `on_torch.py` bind them."""
