"""`llmft screen`: tests the devices of a node with training work."""
