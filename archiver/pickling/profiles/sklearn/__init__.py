"""The profile for scikit-learn."""
