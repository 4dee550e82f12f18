"""A language model as the judge: its prompt, its labels, and their logprobs from here or a server."""
