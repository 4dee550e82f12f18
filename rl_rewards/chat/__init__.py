"""What the policy wrote, and the chat formats that it is written in."""
