"""Codecs for Hugging Face `datasets`."""
