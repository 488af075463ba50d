"""The simulated disk is as unkind as its fault model says, and otherwise does what a real one does."""

from contextlib import closing
from random import Random

from turnkeep.chaos.disk import SECTOR_BYTES, Platter, SimulatedDisk
from turnkeep.core.store.files.disk import LocalDisk, replace_file

A, B, ZERO = (byte * SECTOR_BYTES for byte in (b"a", b"b", b"\0"))


def new_disk():
    return SimulatedDisk(Platter(), lambda call: None, lambda: 0)


def after_power_losses(disk):
    outcomes = set()
    for rng in map(Random, range(200)):
        platter = disk.platter.copy()
        platter.lose_power(lambda rng=rng: rng.random() < 0.5)
        outcomes.add(tuple((path, blob.data) for path, blob in platter.files()))
    return outcomes


def test_sectors_land_in_any_order_until_they_are_synced():
    replace_file(disk := new_disk(), "/f", A + A)
    (file := disk.open("/f")).write(0, B + B)
    assert after_power_losses(disk) == {(("/f", first + second),) for first in (A, B) for second in (A, B)}
    file.sync()
    assert after_power_losses(disk) == {(("/f", B + B),)}


def test_a_file_can_grow_without_its_bytes():
    replace_file(disk := new_disk(), "/f", A)
    disk.open("/f").write(SECTOR_BYTES, B)
    assert after_power_losses(disk) == {(("/f", A + rest),) for rest in (b"", B, ZERO)}


def test_a_rename_is_atomic_and_may_be_lost_until_its_folder_is_synced():
    replace_file(disk := new_disk(), "/old", A)
    disk.rename("/old", "/new")
    assert after_power_losses(disk) == {(("/old", A),), (("/new", A),)}
    disk.sync_dir("/")
    assert after_power_losses(disk) == {(("/new", A),)}


def test_the_fsync_after_a_failed_one_lies():
    replace_file(disk := new_disk(), "/f", A)
    (file := disk.open("/f")).write(0, B)
    disk.platter.blob("/f").spill(lambda: False)
    file.sync()
    assert disk.read("/f") == B and after_power_losses(disk) == {(("/f", A),)}


def test_without_faults_it_answers_as_the_real_disk_does(tmp_path):
    def answers(disk, root):
        def edit(path):
            with closing(disk.open(path, create=True)) as file, closing(disk.open(path)) as other:
                file.write(rng.randrange(9), b"xyz")
                file.truncate(rng.randrange(12))
                return file.read(1, 5), file.try_lock(), other.try_lock(), file.is_at(path)

        def move(path):
            disk.rename(path, f"{root}/{rng.choice('ab')}{path[len(root) + 2 :]}")

        rng = Random(1)
        for _ in range(2000):
            folder = f"{root}/{rng.choice('ab')}"
            on_folder = rng.choice([disk.make_dir, disk.remove, move, lambda path: sorted(disk.names(path))])
            on_file = rng.choice([edit, disk.read, disk.remove, move, lambda path: bool(disk.stamp(path))])
            try:
                yield on_folder(folder) if rng.random() < 0.3 else on_file(f"{folder}/{rng.choice('xy')}")
            except OSError as error:
                yield error.errno

    assert list(answers(new_disk(), "")) == list(answers(LocalDisk(), str(tmp_path)))
