"""The public callbacks: arguments, checkpoint state and logging."""
