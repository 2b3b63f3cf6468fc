"""Summaries and plots."""
