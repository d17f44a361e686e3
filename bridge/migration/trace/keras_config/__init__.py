"""Private. Makes a program from the configuration in a Keras file, so that the file pairs as a traced model does.

file_trace ─► model_graph ─► keras_layers, keras_cells, keras_windows ─► sketch (NumPy)

`unmodelled_settings` finds all that they ignored, and with any of that the program is never run.
"""
