"""`Code`, and what it takes to run a policy's program against tests.

`formats` reads a row's tests as a `Suite`, and `exercise` prepares that once for all the row's samples.
`extract` finds the program in a reply. `local` runs the two in a `Sandbox`, whose own code is in `inside/`,
and `fusion` runs them on a server. Either way, `verdict` turns the tests' outcomes into a score.
"""
