"""Reviewed lists of a library's classes, with checks of their state. Pass one in `trusted=`.

    archiver.load("model.joblib", trusted=[archiver.profiles.sklearn])

`sklearn` loads scikit-learn's fitted models. `omegaconf` loads the configs in Lightning and Hydra
checkpoints. docs/profiles.md says what each checks, and what it leaves out.
"""

from archiver.pickling.profiles.catalog import PROFILES

__all__ = ["omegaconf", "sklearn"]

omegaconf = PROFILES["omegaconf"]
sklearn = PROFILES["sklearn"]
