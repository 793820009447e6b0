"""Programs that show raftsched at work. Run them from the root of the repository."""
