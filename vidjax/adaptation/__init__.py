"""Test-time adaptation: ViTTA, its baselines, and the corruptions that evaluate them."""
