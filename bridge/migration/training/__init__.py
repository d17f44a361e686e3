"""Private. Whether two models train the same: the user's own steps, taken on copies and compared."""
