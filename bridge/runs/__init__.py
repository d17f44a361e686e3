"""Private. Folders of checkpoints: what is in one, which is the latest, how steps are named and pruned."""
