"""Measures compiled programs: beside other ways to train the same model, and beside their plan."""
