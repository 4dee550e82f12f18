"""What runs in the sandbox. It imports only the standard library and itself, so that a fork is cheap.

The *nursery* stays warm, and forks two confined children. The *examiner* holds the tests
and alone reports to the trainer. The *candidate*, new for each sample, runs the policy's program and sees
only inputs.
"""
