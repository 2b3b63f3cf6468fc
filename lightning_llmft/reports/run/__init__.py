"""``llmft report``: from a run's logs to one page. Nothing here imports PyTorch."""
