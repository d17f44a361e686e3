"""S3 on moto's server and MinIO, and GCS on an emulator. The scenarios run in an isolated network."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import bridge
from bridge.storage.bucket import BucketPath
from bridge.transfer import task_runner
from tests.network import isolated
from tests.storage.servers import Server, minio
from tests.support import CORPUS, VALUE, assert_holds, assert_same, random_bits, write

VALUES = {"big": random_bits((2000, 1500)), "half": random_bits((5,), "bfloat16"), "é/n": np.int64(3)}


def scenario_formats(folder, scheme):
    server = Server(scheme)
    source = write(Path(folder, "source"), VALUES)
    for to in ("orbax", "tf", "safetensors"):
        there = f"{server.url}/{to}/c"
        bridge.convert(source, there, to=to, memory="32MiB")
        assert_holds(bridge.open(there), VALUES)
        assert bridge.verify(f"{server.url}/{to}/").ok
        with pytest.raises(bridge.DestinationError, match="exists"):
            bridge.convert(source, there, to=to)
        bridge.convert(there, f"{server.url}/copy/{to}")
        assert bridge.diff(source, f"{server.url}/copy/{to}").equal
        server.download(to, folder)
    assert not server.unfinished()

    fetched, get = [], BucketPath._get
    checkpoint = bridge.open(f"{server.url}/orbax/c")
    BucketPath._get = lambda self, start, stop, room: (fetched.append(stop - start), get(self, start, stop, room))[1]
    assert_same(checkpoint["big"][7, :9], VALUES["big"][7, :9])
    assert sum(fetched) <= 1 << 20
    BucketPath._get = get

    with pytest.raises(bridge.DestinationError, match="bucket cannot overwrite"):
        bridge.convert(source, f"{server.url}/orbax/c", overwrite=True)
    assert_holds(bridge.open(write(f"{server.url}/tf/c", {"w": np.ones(2)}, "tf", overwrite=True)), {"w": np.ones(2)})
    assert len({key.rpartition("-")[2] for key in server.keys("tf/c.data")}) == 1

    (key,) = server.keys("safetensors/")
    server.put(key, server.get(key)[:-100_000])
    assert "truncated" in bridge.verify(f"{server.url}/{key}").problems[0][1]
    with pytest.raises(bridge.FormatError, match="does not exist"):
        bridge.open(f"{server.url}/nothing")
    for name in ("sm2-basic-pitch", "tf1-estimator-taxi", "tfv1-session-bundle", "orbax-v1", "t5x-tiny", "flax-dncnn"):
        if CORPUS.is_dir():
            assert bridge.diff(server.upload(CORPUS / name, name), CORPUS / name).equal
    if CORPUS.is_dir():
        model = f"{server.url}/sm2-basic-pitch"
        bridge.convert(model, f"{server.url}/export", like=model)
        assert bridge.diff(f"{server.url}/export", model).equal and server.keys("export/saved_model.pb")


@pytest.mark.parametrize("scheme", ["minio" if minio() else "s3", "gs"])
def test_every_format(scheme, tmp_path):
    from tests.frameworks import orbax_restore, tf_values

    isolated(scenario_formats, tmp_path, scheme)
    assert_same(orbax_restore(tmp_path / "orbax/c")["big"], VALUES["big"])
    assert_same(tf_values(tmp_path / "tf/c")["big" + VALUE], VALUES["big"])
    assert (tmp_path / "orbax/c/commit_success.txt").exists()


def scenario_steps(folder, scheme):
    server = Server(scheme, MOTO_S3_DEFAULT_MAX_KEYS="4")
    for number in range(9):
        server.put(f"run/0-logs-{number}.txt", b"x")
    if scheme == "s3":
        assert server.bucket.meta.client.list_objects_v2(Bucket="bucket")["IsTruncated"]
    for step in (8, 9, 10):
        bridge.jax.save(f"{server.url}/run", {"step": step}, step=step, keep=2)
        bridge.jax.save(f"{server.url}/tf", {"step": step}, step=step, keep=1, to="tf")
    assert not server.keys("run/8/") and not server.keys("tf/ckpt-9") and len(server.keys("run/0-logs")) == 9
    for key in server.keys("run/10/"):
        if "commit_success" not in key:
            server.put(key.replace("/10/", "/11/"), server.get(key))
    with pytest.warns(bridge.BridgeWarning, match="11 is not a finished"):
        assert bridge.jax.load(f"{server.url}/run") == bridge.jax.load(f"{server.url}/tf") == {"step": 10}
    with pytest.raises(bridge.FormatError, match="unfinished"):
        bridge.open(f"{server.url}/run/11")
    bridge.jax.save(f"{server.url}/run", {"step": 11}, step=11, overwrite=True)
    assert bridge.jax.load(f"{server.url}/run") == {"step": 11}


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_steps_beyond_the_first_page_of_a_listing(scheme, tmp_path):
    isolated(scenario_steps, tmp_path, scheme)


def scenario_rivals(folder):
    server = Server("s3")
    for to in ("orbax", "tf"):
        started = threading.Barrier(2)

        def attempt(value, to=to, started=started):
            def both_are_writing(done, total):
                if done == 8:
                    started.wait(30)

            try:
                return write(f"{server.url}/{to}", {"w": np.int64(value)}, to, progress=both_are_writing) and value
            except bridge.DestinationError:
                return 0

        with ThreadPoolExecutor(2) as pool:
            assert sorted(pool.map(attempt, (1, 2))) == [0, bridge.open(f"{server.url}/{to}")["w"].read()]


def test_two_writers(tmp_path):
    isolated(scenario_rivals, tmp_path)


def scenario_outage(folder):
    import socket
    import socketserver

    server, relaying = Server("s3"), threading.Event()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", 9000)) as upstream:

                def pump(source, sink):
                    while relaying.is_set() and (data := source.recv(65536)) and relaying.is_set():
                        sink.sendall(data)
                    sink.shutdown(socket.SHUT_RDWR)

                threading.Thread(target=pump, args=(upstream, self.request), daemon=True).start()
                pump(self.request, upstream)

    relay = socketserver.ThreadingTCPServer(("127.0.0.1", 9001), Relay)
    relay.daemon_threads = True
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:9001"
    os.environ["AWS_MAX_ATTEMPTS"] = "1"
    task_runner._TASK_BYTES = 4 << 20  # so that some files are whole by then
    many = {f"w{n}": random_bits((1 << 20,), seed=n) for n in range(6)}
    for to, before in (("orbax", None), ("tf", VALUES)):
        path = f"{server.url}/{to}/c"
        relaying.set()
        if before:
            write(path, before, to)
        with pytest.raises(bridge.StorageError, match="cannot write s3://bucket"):
            write(
                path,
                many,
                to,
                overwrite=True,
                memory="16MiB",
                progress=lambda done, total: done > total / 2 and relaying.clear(),
            )
        relaying.set()
        left = set(server.keys(f"{to}/")) - {"tf/c.index"}
        if before:
            assert_holds(bridge.open(path), before)
        else:
            with pytest.raises(bridge.FormatError):
                bridge.open(path)
        assert_holds(bridge.open(write(path, many, to, overwrite=bool(before))), many)
        assert left and left.isdisjoint(server.keys(f"{to}/"))


def test_a_server_that_drops_out_mid_write(tmp_path):
    isolated(scenario_outage, tmp_path)


def scenario_denied(folder):
    server = Server("s3", INITIAL_NO_AUTH_ACTION_COUNT="1")
    for attempt in (lambda: bridge.open(f"{server.url}/c"), lambda: write(f"{server.url}/c", VALUES)):
        with pytest.raises(bridge.StorageError, match="s3://bucket/c.*Access is denied"):
            attempt()


def test_denied_access(tmp_path):
    isolated(scenario_denied, tmp_path)
