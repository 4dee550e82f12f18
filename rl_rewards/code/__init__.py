"""`Code`: running the policy's program against tests."""
