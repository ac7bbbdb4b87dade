"""Times a compiled program beside other ways to train the same model: `make bench`."""
