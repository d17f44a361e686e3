"""Private. Pairs the layers of two traced models by what they compute.

structure ─► ties (trial, then hints) ─► rearrangements
"""
