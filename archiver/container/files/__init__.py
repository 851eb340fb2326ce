"""An archive's files, in a directory or a zip: opening, committing and removing them."""
