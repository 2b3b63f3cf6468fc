"""What a run reads and writes, by its own counters and by outside tools, and how often it should save."""
