"""Private. Whether two traced models compute the same, and if not, where and why they part."""
