"""Where a fit's time goes: each rank times its own steps, and the ranks' figures are compared now and then."""
