"""The built-in families. The manual has a table of each one's options, so `Args` list only what that leaves out."""
