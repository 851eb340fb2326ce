"""Folders of files: scan one on a disk, store it, read files from the store, and extract it."""
