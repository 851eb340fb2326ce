"""The profile for OmegaConf."""
