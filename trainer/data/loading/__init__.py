"""Getting images from their files into batches: the cache, and the workers."""
