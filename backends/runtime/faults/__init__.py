"""How a run meets signals, dead ranks, hangs and a loss that goes wrong."""
