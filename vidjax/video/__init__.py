"""The model family of video classifiers and encoders."""
