import errno
import shutil
import signal
import threading

import pytest

from tandem.run import saver
from tandem.system import memory
from tandem.system.storage import CannotWrite
from tandem.trainer import state as tensors
from tests.resume.test_resume import At
from tests.support import train, weights

SETTINGS = {"run__steps": 5, "run__checkpoint_every": 2, "run__keep_checkpoints": 1}
MOVING_REFERENCE = {"algorithm__beta": 0.1, "algorithm__sync_ref_model": True, "algorithm__ref_model_sync_steps": 1}


@pytest.fixture
def disk(monkeypatch):
    """Holds up each background write until it is released, and then fails it if it has an `error`."""
    released = threading.Event()
    released.error = None
    released.background_writes = 0
    write_data = tensors._Writer.write_data

    def slowly(*arguments):
        if threading.current_thread() is not threading.main_thread():
            released.background_writes += 1
            assert released.wait(120)
            if released.error:
                raise released.error
        return write_data(*arguments)

    monkeypatch.setattr(tensors._Writer, "write_data", slowly)
    monkeypatch.setattr(saver, "GRACE", 0)
    monkeypatch.setattr(saver, "spare_bytes", lambda: 2**30)
    yield released
    released.set()


def kept(project):
    return sorted(path.name for path in project.parent.glob("run/checkpoints/step-*"))


@pytest.mark.parametrize("more", [{}, MOVING_REFERENCE])
def test_training_goes_on_during_a_write_which_holds_the_state_of_its_own_step(project, disk, usual_weights, more):
    seen = []
    watch = [At(lambda: (seen.append(kept(project)), disk.set()), step=4)]
    result = train(project, python={"callbacks": watch}, **SETTINGS | more | {"run__keep_checkpoints": 3})
    assert (seen, kept(project)) == ([[]], ["step-000002", "step-000004", "step-000005"])
    assert weights(result) == usual_weights(run__steps=5, **more)

    for later in kept(project)[1:]:
        shutil.rmtree(result.run_dir / "checkpoints" / later)
    longer = train(project, **SETTINGS | more | {"run__steps": 6})
    assert weights(longer) == usual_weights(run__steps=6, **more)


def test_a_write_that_fails_stops_the_run_and_leaves_the_one_before(project, disk):
    train(project, run__steps=1)
    disk.error = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(CannotWrite, match="the disk is full"):
        train(project, python={"callbacks": [At(disk.set, step=3)]}, **SETTINGS)
    assert [path.name for path in project.parent.glob("run/checkpoints/*")] == ["step-000001"]


def test_a_signal_waits_for_the_write_and_then_saves_the_last_step(project, disk):
    def interrupt():
        signal.raise_signal(signal.SIGTERM)
        threading.Timer(0.2, disk.set).start()

    with pytest.raises(KeyboardInterrupt):
        train(project, python={"callbacks": [At(interrupt, step=3)]}, **SETTINGS | {"run__keep_checkpoints": 3})
    assert kept(project) == ["step-000002", "step-000003"]


def test_without_room_for_a_copy_training_waits(project, disk, monkeypatch):
    monkeypatch.setattr(saver, "spare_bytes", lambda: 1000)
    seen = []
    train(
        project,
        python={"callbacks": [At(lambda: seen.extend(kept(project)), step=2)]},
        run__steps=2,
        run__checkpoint_every=1,
    )
    assert (seen, disk.background_writes) == (["step-000001"], 0)


@pytest.mark.skipif(not memory.Path("/proc/self/cgroup").exists(), reason="needs Linux")
def test_a_container_s_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    for folder, (limit, usage, cache) in ((tmp_path, memory.CGROUP_V2), (tmp_path / "memory", memory.CGROUP_V1)):
        folder.mkdir(exist_ok=True)
        for name, text in ((limit, "1000\n"), (usage, "900\n"), ("memory.stat", f"anon 5\n{cache} 200\n")):
            (folder / name).write_text(text)
    assert set(memory._cgroups()) == {(1000, 700)}
    assert memory.spare_bytes() <= 300
