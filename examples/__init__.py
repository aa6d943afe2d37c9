"""Parts of one's own, as docs/extending.md uses them."""
