"""What runs in a trial's ranks, around the user's script."""
