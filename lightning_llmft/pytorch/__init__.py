"""What this package knows of PyTorch: bits, modules, training state, wrappers and ranks."""
