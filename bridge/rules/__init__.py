"""Private. The rule language: patterns, steps, applying and inverting rules, and fitting a target."""
