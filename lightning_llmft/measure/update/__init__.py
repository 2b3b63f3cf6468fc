"""What an update should give, worked out just before it runs, and compared with what it gave."""
