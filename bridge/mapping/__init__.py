"""Private. Turning one checkpoint into another: rules, matching and layer recipes."""
