"""Private. Pairs the layers of two traced models by what they compute.

perspectives ─► structure ─► ties (trial, then hints) ─► matched_weights ─► rearrangements

`perspectives` takes its proposals from `expert_stacks`, `lone_adapters`, `one_hot_tables` and `padded_vocabulary`.
"""
