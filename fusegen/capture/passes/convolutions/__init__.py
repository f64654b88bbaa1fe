"""The passes that rewrite convolutions for a GPU."""
