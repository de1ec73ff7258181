"""Which row of which source stands at each step, and how a saved position finds its place again."""
