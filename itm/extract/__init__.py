"""Photos and captions in, features out."""
