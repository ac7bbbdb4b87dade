"""IR-to-IR passes and analyses."""
