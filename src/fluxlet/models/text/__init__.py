"""Language models, and generating text with them."""
