"""Codecs for pandas. Streams hold none of its internals, so they outlive its versions."""
