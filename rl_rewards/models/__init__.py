"""Runs reward models and local judges.

A *family* defines a model's input tokens and its head. An *engine* runs token ids through the model.
"""
