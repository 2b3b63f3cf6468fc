"""`llmft run`: protection for scripts and trainers that know nothing of it."""
