"""Plans: which examples stand in which row of which step, decided from sizes alone."""
