"""The parts that proof by re-execution is built from."""
