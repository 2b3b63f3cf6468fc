"""Lightning's Trainer. Nothing outside this package touches its private API."""
