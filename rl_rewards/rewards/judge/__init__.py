"""Language models as judges: `Judge`, and `Rubric` and `Pairwise`, which put their questions to one.

A `Task` says what is to be decided, and a `Grading` holds the prompts and labels for it. Each sample becomes
a `Case`: its prompt, and shorter drafts of it. `LocalJudge` or `RemoteJudge` gets a `Reading` of each
case, which is the labels' probabilities, and `Scoring` turns that into a score.
"""
