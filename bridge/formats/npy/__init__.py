"""Private. Files that are made of NumPy's .npy records: .npz archives, and Equinox's leaves."""

MAGIC = b"\x93NUMPY"  # how every record starts
