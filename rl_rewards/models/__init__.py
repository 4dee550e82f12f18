"""Reward models: `families` say which tokens and which head, and `engines` run them."""
