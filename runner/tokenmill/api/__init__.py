"""The Python interface. Its names are exported by `tokenmill` itself."""
