"""What SSD, the delta rule and the convolution share: packed sequences, state pools, records, and chunk maths."""
