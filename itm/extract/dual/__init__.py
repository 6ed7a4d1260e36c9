"""Dual encoders, such as SigLIP 2 and CLIP, which score a pair by the cosine of its two pooled embeddings.

On a model's first use, transformers loads it, and the native backend is verified against that reference. The resulting
`ModelSpec` is cached. `vision` and `text` then use the native backend if it passed, and otherwise transformers.
"""
