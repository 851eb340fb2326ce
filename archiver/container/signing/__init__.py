"""Ed25519 keys, and the signatures in a manifest."""
