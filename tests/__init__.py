import gc

gc.set_threshold(100_000, 20, 100)  # the frameworks make millions of objects, and collecting took a fifth of the time
