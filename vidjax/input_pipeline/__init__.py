"""Delivers training batches to the devices, by streaming or from a cache in device memory."""
