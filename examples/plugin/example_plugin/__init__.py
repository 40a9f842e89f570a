"""It imports nothing: detection loads `grid` for every plan, which should not have to wait for torch."""
