"""Reading a pretrained model lazily, one tensor at a time."""
