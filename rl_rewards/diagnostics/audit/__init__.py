"""Trying to cheat a reward, and measuring it, before training."""
