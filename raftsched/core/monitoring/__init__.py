"""What a partition counts, keeps and reads out so that people can see what it does."""
