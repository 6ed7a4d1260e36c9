"""Encoders, which map regions and tokens into the joint space, and their layers."""
