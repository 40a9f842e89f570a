"""Deals the batches of a user's loader out over the ranks."""
