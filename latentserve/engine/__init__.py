"""Pages, scheduling and the step that runs a batch."""
