"""Gets images from their files into batches: their order, the cache and the workers."""
