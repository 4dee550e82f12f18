"""A language model as the judge, here or on a server, and the rewards that put questions to one."""
