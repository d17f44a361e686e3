"""Private. One call of a model as a program, and the layers that it shows.

operations, program ─► low_rank ─► uses, rotations ─► layer_nodes ─► layer_graph
"""
