"""`mfi run`: the poll loop, its tasks, and the threads that mine, serialize and commit."""
