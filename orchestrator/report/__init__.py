"""What people read: progress and summaries on the terminal."""
