"""`make benchmark`. `docs/speed.md` has the method and the figures."""
