"""Copies of a reward on a Ray cluster."""
