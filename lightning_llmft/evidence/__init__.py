"""Evidence files: what a proven fault leaves behind, and running it again."""
