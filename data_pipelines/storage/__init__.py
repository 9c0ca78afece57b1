"""Access to local and `gs://` files: paths, listings, locks, outputs and the cache."""
