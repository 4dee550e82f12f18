"""Finds the text of a reply's final answer.

`spans` finds values in prose. `extractors` and `statement` propose some of those values as candidates, and
`selection` picks the candidate that the reply stands by.
"""
