"""Flags and facts in, a plan out. Nothing here imports torch."""
