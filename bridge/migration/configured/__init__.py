"""Private. Makes a program from the configuration in a Keras file, so that the file pairs as a traced model does.

file_tracing ─► wiring (models) ─► keras_layers, keras_cells, keras_windows (layers) ─► sketch (NumPy)
"""
