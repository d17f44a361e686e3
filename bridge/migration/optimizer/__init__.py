"""Private. Drafts the rules for an optimizer's slots, its counters and moving averages."""
