"""Private. Pairs the layers of two models by their names and shapes, through each library's convention."""
