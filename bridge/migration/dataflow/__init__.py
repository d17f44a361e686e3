"""Private. Pairs the layers of two traced models by what they compute, and checks the result.

program ─► uses ─► layer_graph ─► structure ─► ties (trial, then hints) ─► arranging ─► rules ─► checking
"""
