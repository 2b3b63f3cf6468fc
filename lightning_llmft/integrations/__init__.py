"""The frameworks' loops, and the session that assembles a protected run."""
