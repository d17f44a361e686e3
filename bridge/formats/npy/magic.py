"""How every .npy record starts."""

MAGIC = b"\x93NUMPY"
