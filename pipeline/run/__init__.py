"""From a step to its planned rows, from those to their examples, and from those to the batch."""
