"""Private. zarr arrays, in folders or in an OCDBT database."""
