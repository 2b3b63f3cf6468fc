"""Reading tensors: the index, the scan and its back ends, and the probes."""
