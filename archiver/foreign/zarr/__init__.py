"""zarr stores. Call `xds.libraries.require` before importing a module of this package."""
