"""Random access to the videos of a training set or an inference call."""
