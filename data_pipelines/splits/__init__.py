"""Groups the clips of each recording, and splits videos into training and held-out sets."""
