"""Keys, values and blocks of rows as bytes."""
