"""What every codec builds on, and the table that finds a codec."""
