"""Messages, and how they get back to their queue."""
