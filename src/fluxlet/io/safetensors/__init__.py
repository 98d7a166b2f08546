"""The safetensors container, whoever wrote it."""
