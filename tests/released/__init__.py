"""What users stored with the released commit opens whole and stays warm. These tests use only the public interface.

`app/` holds programs that run on any version. `python -m tests.released.make` runs them on the released code, and
writes `stored.tar.xz` and `keys.json`; `make_poisoned` writes `poisoned.tar.xz`.
If a test fails, mend the code: users cannot make their files again.
"""
