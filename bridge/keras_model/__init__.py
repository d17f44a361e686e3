"""Private. What Keras means, for its files and both live backends: configurations, variables and slots."""
