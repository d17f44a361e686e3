"""Private. Which layer of one model is which of another, and the rules that follow. No framework is imported."""
