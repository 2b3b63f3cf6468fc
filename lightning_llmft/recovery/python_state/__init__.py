"""What a step reads or changes besides the weights and moments: generators, counters, logs and attributes."""
