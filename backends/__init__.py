"""What a Program is turned into."""
