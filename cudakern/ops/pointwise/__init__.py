"""The ops of the pointwise family, which run at the memory's speed."""
