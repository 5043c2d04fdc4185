"""What release 1 saved, pickled and computed, which every later release must open and repeat."""
