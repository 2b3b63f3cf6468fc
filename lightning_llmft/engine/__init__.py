"""One protected optimizer step. Knows no framework."""
