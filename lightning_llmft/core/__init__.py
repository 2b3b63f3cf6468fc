"""Errors, records, bit views and checksums."""
