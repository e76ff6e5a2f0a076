"""Every form of reading and writing, with device arrays and strided views."""

import shutil
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

import gpumpi
from gpumpi import MPI
from gpumpi._staging import files
from tests.mpi import plain as plain_mpi
from tests.mpi.random_staging import FILE_FORMS, file_call
from tests.mpi.support import (
    BLANK,
    Counts,
    Gate,
    assert_holds,
    blank,
    device,
    padded,
    pattern,
    place,
    side_stream,
)

SIZE = 1000
MODE = MPI.MODE_CREATE | MPI.MODE_RDWR


def skip_if_it_cannot_fall_short(form):
    if form.endswith("_begin") and MPI.get_vendor()[0] == "Open MPI":
        pytest.skip("Open MPI never completes a split read past the end of a file")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def file(path):
    opened = MPI.File.Open(MPI.COMM_SELF, str(path), MODE)
    yield opened
    opened.Close()


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(files, "CHUNK_SIZE", 256)


@pytest.mark.parametrize("form", FILE_FORMS)
def test_every_form_writes_and_reads_and_a_short_read_changes_only_its_bytes(file, path, form):
    values, counts = pattern(2 * SIZE), Counts()
    assert file_call(file, "write", form, device(values)[::2]).Get_count() == SIZE
    file.Sync()
    assert path.read_bytes() == values[::2].tobytes()
    assert counts["copies", "bytes_to_host"] == SIZE
    for size in (SIZE, 2 * SIZE):
        if size > SIZE:
            skip_if_it_cannot_fall_short(form)
        file.Set_view()
        target, counts = blank(size), Counts()
        status = file_call(file, "read", form, target)
        assert_holds(target, padded(values[::2].copy(), size))
        assert counts["copies", "bytes_from_host"] == status.Get_count() >= SIZE
        if "shared" not in form and "ordered" not in form:
            assert status.Get_count() == SIZE
            assert counts["copies", "bytes_to_host"] == 0


@pytest.mark.parametrize("form", ["{}_at_all", "I{}_at_all", "{}_ordered", "{}_at_all_begin"])
def test_ranks_may_mix_kinds_of_memory(comm, form):
    folder = comm.bcast(None if comm.rank else tempfile.mkdtemp())
    file = MPI.File.Open(comm, f"{folder}/data", MODE)
    values, counts = pattern(SIZE, comm.rank), Counts()
    file_call(file, "write", form, values if comm.rank else device(values), comm.rank * SIZE)
    file.Sync()
    comm.Barrier()
    file.Sync()
    assert Path(folder, "data").read_bytes() == pattern(SIZE, 0).tobytes() + pattern(SIZE, 1).tobytes()
    file.Set_view()
    target = blank(SIZE, "device" if comm.rank else "host")
    file_call(file, "read", form, target, comm.rank * SIZE)
    assert_holds(target, values)
    assert counts["copies", "bytes_from_host" if comm.rank else "bytes_to_host"] == SIZE
    file.Close()
    comm.Barrier()
    if comm.rank == 0:
        shutil.rmtree(folder)


@pytest.mark.parametrize("form", ["{}", "{}_at"])
@pytest.mark.parametrize("kind", ["device", "host"])
def test_chunks_follow_the_view_and_the_pointer(file, path, small_chunks, form, kind):
    every_other = MPI.INT.Create_resized(0, 8).Commit()
    file.Set_view(16, MPI.INT, every_other)
    every_other.Free()
    values, target, counts = pattern(600, dtype=np.int32), blank(600, kind, np.int32), Counts()
    file.Seek(5)
    assert file_call(file, "write", form, place(kind, values)[::2], 5).Get_count(MPI.INT) == 300
    assert file.Get_position() == (5 if "at" in form else 305)
    file.Sync()
    assert (np.fromfile(path, np.int32)[4 + 10 :: 2] == values[::2]).all()
    file.Seek(5)
    assert file_call(file, "read", form, target[::2], 5).Get_count(MPI.INT) == 300
    values[1::2] = blank(1, "host", np.int32)
    assert_holds(target, values)
    assert counts["copies", "batches"] >= 6 if kind == "device" else counts["copies", "batches"] == 0


def test_a_short_read_in_chunks(file, path, small_chunks):
    path.write_bytes(pattern(600))
    target, status = blank(2000), MPI.Status()
    file.Read(target, status)
    assert status.Get_count() == 600
    assert_holds(target, padded(pattern(600), 2000))
    position = file.Get_position()
    file.Seek(0)
    file.Read(np.zeros(2000, np.uint8))
    assert position == file.Get_position()


@pytest.mark.parametrize("form", ["{}", "{}_at_all", "I{}_at", "{}_all_begin"])
@pytest.mark.parametrize("length, inside", [(100, 50), (103, 53), (0, 0)])
def test_a_short_read_through_a_view_with_gaps(file, path, form, length, inside):
    skip_if_it_cannot_fall_short(form)
    path.write_bytes(pattern(120)[:length])
    tile = MPI.BYTE.Create_contiguous(10)
    spaced = tile.Create_resized(0, 20).Commit()
    file.Set_view(0, MPI.BYTE, spaced)
    target = blank(200)
    assert file_call(file, "read", form, target).Get_count() == inside
    assert_holds(target, padded(pattern((6, 20))[:, :10].ravel()[:inside], 200))
    tile.Free()
    spaced.Free()


@pytest.mark.parametrize("form", ["{}_at", "I{}_at"])
def test_a_datatype_with_gaps(file, path, small_chunks, form):
    pairs = MPI.BYTE.Create_vector(2, 3, 5).Commit()
    values, target = pattern((100, 8)), blank((120, 8))
    file_call(file, "write", form, [device(values), pairs])
    file.Sync()
    assert path.read_bytes() == values[:, [0, 1, 2, 5, 6, 7]].tobytes()
    file_call(file, "read", form, [target, pairs])
    values[:, 3:5] = BLANK
    assert_holds(target, padded(values, target.nbytes))
    pairs.Free()


def test_another_representation(file, path, small_chunks):
    try:
        file.Set_view(0, MPI.INT, MPI.INT, "external32")
    except MPI.Exception:
        pytest.skip("the library has no external32 for files")
    values, target = pattern(100, dtype=np.int32), blank(100, dtype=np.int32)
    file.Write_at(0, values)
    file.Write_at(100, device(values))
    file.Sync()
    assert path.read_bytes()[:400] == path.read_bytes()[400:]
    file.Read_at(100, target)
    assert_holds(target, values)


@pytest.mark.parametrize("kind", ["host", "device"])
def test_another_representation_beside_a_busy_progress_thread(file, kind):
    """Open MPI's own component crashes if that thread is in MPI during a conversion."""
    try:
        file.Set_view(0, MPI.INT, MPI.INT, "external32")
    except MPI.Exception:
        pytest.skip("the library has no external32 for files")
    pending, small = MPI.COMM_SELF.Irecv(blank(9999), 0, 5), [blank(1), blank(1)]
    for seed in range(300):
        values = pattern(100, seed, np.int32)
        source, target = place(kind, values), blank(100, kind, np.int32)
        MPI.COMM_SELF.Sendrecv(small[0], 0, 1, small[1], 0, 1)
        for _ in range(5):
            file.Write_at(0, source)
            file.Read_at(0, target)
        assert_holds(target, values)
    pending.Cancel()
    pending.Wait()


@pytest.mark.parametrize("at_once", [False, True])
def test_plain_mpi4py_can_wait_for_a_read(file, path, monkeypatch, at_once):
    if at_once:
        monkeypatch.setattr(files, "has_unsafe_requests", lambda file: True)
    path.write_bytes(pattern(SIZE))
    target, status, counts = blank(2 * SIZE), MPI.Status(), Counts()
    request = file.Iread_all(target)
    assert not at_once or counts["copies", "bytes_from_host"] == SIZE
    plain_mpi.Request.Wait(request, status)
    assert status.Get_count() == SIZE
    assert_holds(target, padded(pattern(SIZE), 2 * SIZE))


@pytest.mark.parametrize("form", [form for form in FILE_FORMS if form.startswith("I") or form.endswith("_begin")])
@pytest.mark.parametrize("kind", ["device", "host"])
def test_no_call_stays_pending_where_that_is_unsafe(file, path, monkeypatch, form, kind):
    monkeypatch.setattr(files, "has_unsafe_requests", lambda file: True)
    path.write_bytes(pattern(SIZE))
    name, target, status = form.format("read").capitalize(), blank(SIZE, kind), MPI.Status()
    request = getattr(file, name)(*[0] * ("_at" in form), target)
    assert_holds(target, pattern(SIZE))
    if request is None:
        with pytest.raises(MPI.Exception):
            getattr(file, name)(*[0] * ("_at" in form), target)
        getattr(file, name.replace("_begin", "_end"))(target, status)
    else:
        assert request.Test(status)
    assert status.Get_count() == SIZE


def test_an_atomic_file_gets_one_call(file, small_chunks):
    source = device(pattern(SIZE))
    file.Set_atomicity(True)
    counts = Counts()
    file.Write(source)
    assert (counts["copies", "batches"], counts["copies", "bytes_to_host"]) == (1, SIZE)


def test_segments_orders_and_empty_arrays(file, path):
    values = pattern((4, 5))
    array = device(values)
    file.Write(gpumpi.Segments([array[3], array[0]]))
    file.Write(blank(0))
    file.Write(gpumpi.Ordered(array, "F"))
    file.Write(gpumpi.Ordered(values, "F"))
    file.Write(place("managed", values))
    file.Write(place("managed", values)[0, :1][::-1])
    file.Sync()
    assert (
        path.read_bytes() == values[[3, 0]].tobytes() + 2 * values.T.tobytes() + values.tobytes() + values.tobytes()[:1]
    )


def test_a_write_sees_the_work_on_its_stream(file, path):
    source, values = blank(SIZE), device(pattern(SIZE))
    file.Write_at(0, source)  # a first use may wait for the whole device
    with side_stream(), Gate() as gate:
        source[...] = values
        threading.Timer(0.01, gate.open).start()
        file.Write_at(0, source)
    file.Sync()
    assert path.read_bytes() == pattern(SIZE).tobytes()


def test_errors_lose_nothing(file, path, small_chunks):
    path.write_bytes(pattern(SIZE))
    target = blank(SIZE)
    with pytest.raises(ValueError, match="cannot infer count"):
        file.Read([target[:7], MPI.INT])
    with pytest.raises(TypeError, match="offset, buf, status"):
        file.Read_at(target)
    reading = MPI.File.Open(MPI.COMM_SELF, str(path), MPI.MODE_RDONLY)
    for write in (reading.Write, reading.Iwrite, reading.Write_all):
        with pytest.raises(MPI.Exception):
            write(target)
    reading.Close()
    assert_holds(target, blank(SIZE, "host"))
    file.Read_all_begin(target)
    with pytest.raises(MPI.Exception):
        file.Read_all_begin(blank(8))
    file.Read_all_end(target)
    assert_holds(target, pattern(SIZE))
