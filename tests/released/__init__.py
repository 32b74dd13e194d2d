"""What users stored with a released version opens whole and stays warm. These tests use only the public interface.

`app/` holds programs that run on any version. `python -m tests.released.make` runs them on knobs 0.1, and writes
`stored.tar.xz` and `keys.json`. With 0.2, `make_0_2` writes `stored-0.2.tar.xz` and `make_poisoned` `poisoned.tar.xz`.
If a test fails, mend the code: users cannot make their files again.
"""
