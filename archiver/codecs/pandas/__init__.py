"""Codecs for pandas. Streams hold none of its internals, so other versions can load them."""
