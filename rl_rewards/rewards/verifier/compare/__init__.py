"""Decides whether an answer equals its reference. The entry points are in `answers` and `choices`."""
