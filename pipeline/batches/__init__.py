"""From the planned rows of a step to its batch."""
