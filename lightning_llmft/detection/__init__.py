"""Statistics that make a step suspect."""
