"""Loads trained models, and runs batched inference on videos."""

from vidjax.inference.load import load
from vidjax.inference.predictions import Embeddings
from vidjax.inference.video_model import Model

__all__ = ["Embeddings", "Model", "load"]
