"""Starts, watches and stops ranks."""
