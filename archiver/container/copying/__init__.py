"""Copy an archive from one place to another, without unpickling it."""
