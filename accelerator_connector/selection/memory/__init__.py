"""How much memory a rank needs under each strategy, and what `auto` makes of that. All of it is arithmetic."""
