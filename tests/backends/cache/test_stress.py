import contextlib
import random
import time
import traceback
import warnings

import knobs
from knobs.backends.cache.local import cache_folders, inventory, prune, verify
from tests.backends.cache.real import compile_fill
from tests.backends.cache.support import root, start, tallied, tally, wait_until

SEED = 20240607
VARIANTS = 6
ROUNDS = 60


def test_eight_processes_killed_damaged_and_pruned_serve_only_right_binaries(tmp_path):
    with knobs.cache.scope(dir=tmp_path / "clean"):
        clean = [compile_fill(value).kernel for value in range(VARIANTS)]
    knobs.install()
    knobs.cache.max_entries = VARIANTS - 1
    warnings.simplefilter("ignore")
    served, failures = tmp_path / "served", tmp_path / "failures"

    def work(seed):
        rng = random.Random(seed)
        try:
            while True:
                value = rng.randrange(VARIANTS)
                with knobs.compilation.scope(always_compile=rng.random() < 0.02):
                    tally(served, "right" if compile_fill(value).kernel == clean[value] else "wrong")
                time.sleep(rng.random() / 50)
        except BaseException:
            tally(failures, traceback.format_exc())

    rng, store = random.Random(SEED), cache_folders.own_store()

    def damage():
        paths = sorted(root().glob("[A-Z2-7]*/*"))
        path = rng.choice([path for path in paths if path.suffix in (".cubin", ".json")])
        data = bytearray(path.read_bytes())
        at = rng.randrange(len(data))
        data[at] ^= 1 << rng.randrange(8)
        rng.choice([path.unlink, lambda: path.write_bytes(data), lambda: path.write_bytes(data[:at])])()

    workers = [start(work, SEED + number) for number in range(8)]
    try:
        for turn in range(ROUNDS):
            goal = len(tallied(served)) + 8
            wait_until(lambda goal=goal: len(tallied(served)) >= goal or failures.exists())
            with contextlib.suppress(OSError, IndexError, ValueError):  # the victim may be gone already
                damage()
            if turn % 2:
                victim = rng.randrange(8)
                workers[victim].kill()
                workers[victim].join()
                workers[victim] = start(work, SEED + 8 + turn)
            if turn % 5 == 0:
                list(prune.evict(store, inventory.scan(store.root), max_entries=2))
                prune.sweep_everything(store)
    finally:
        for worker in workers:
            worker.kill()
            worker.join()

    assert not failures.exists(), failures.read_text()
    assert set(tallied(served)) == {"right"}
    assert [compile_fill(value).kernel for value in range(VARIANTS)] == clean
    prune.sweep_everything(store)
    assert "damaged" not in {verify.verify(store, key).state for key in inventory.keys(store.root)}
    assert list((root() / ".knobs/tmp").iterdir()) == list((root() / ".knobs/locks").iterdir()) == []
