"""A record, the list of the kernel variants that a job used: writing one, and compiling it elsewhere."""
