"""Profiles: reviewed lists of a library's classes. Pass one in `trusted=`.

A profile allows the listed classes, and checks their saved state before they are built:

    archiver.load("model.joblib", trusted=[archiver.profiles.sklearn])
"""

from archiver.pickling.profiles.catalog import PROFILES

__all__ = ["omegaconf", "sklearn"]

omegaconf = PROFILES["omegaconf"]
"""Allows the OmegaConf configs that Lightning and Hydra checkpoints hold."""

sklearn = PROFILES["sklearn"]
"""Allows the fitted models of scikit-learn."""
