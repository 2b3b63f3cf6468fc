"""The stand-in for faulty hardware."""
