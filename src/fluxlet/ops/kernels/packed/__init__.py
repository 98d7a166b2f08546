"""Dense layers and convolutions whose weights were packed beforehand, for inference."""
