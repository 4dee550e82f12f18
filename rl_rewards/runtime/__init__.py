"""The event loop, the ranks and the processes behind a call."""
