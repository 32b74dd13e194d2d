"""Stage 5: write the kernel as C. `kernel.emit` is the way in."""
