"""Private. Pairs the layers of two traced models by what they compute.

perspectives ─► structure ─► ties (trial, then hints) ─► matched_weights ─► rearrangements
"""
