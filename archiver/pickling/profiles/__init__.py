"""Trust profiles: the classes of a library that load with checks, and without its code."""
