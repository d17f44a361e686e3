"""Private. One call of a model as a program, and the layers that it shows.

program ─► uses ─► layer_graph
"""
