"""Reading users' text and YAML, and writing JSON Lines."""
