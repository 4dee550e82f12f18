"""Turns the text of an answer into a tree, in three steps: `notation`, `lexer` and `parser`."""
