"""Private. How each library keeps its layers and optimizers, to and from one canonical form."""
