"""Reads and writes YouTube-8M feature shards, vocabularies and Kaggle submission files."""
