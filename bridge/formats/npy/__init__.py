"""Private. Files that are made of NumPy's .npy records: .npz archives, and Equinox's leaves."""
