"""A score as a weighted sum of terms, and the terms."""
