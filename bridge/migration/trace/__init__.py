"""Private. One call of a model as a program, and the layers that it shows.

operations, program ─► uses ─► layer_nodes ─► layer_graph
"""
