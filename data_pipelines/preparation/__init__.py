"""Decodes videos once into shards of JPEG frames."""
