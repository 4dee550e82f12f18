"""Language models as judges: `Judge`, and `Rubric` and `Pairwise`, which put their questions to one.

A sample takes these steps:

1. `templates`: a `Task` says what is to be decided, and which template asks for that.
2. `prompts`: the template and the sample become a `Prompt`, which can be shortened until it fits.
3. `local` or `remote`: the model answers with a `Verdict`, which holds each label's probability.
4. `labels`: a `VerdictScorer` turns the verdict into a score.
"""
