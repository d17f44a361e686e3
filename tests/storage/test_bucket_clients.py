"""What we ask of a bucket's client: conditions, parts, retries and credentials. In an isolated network."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import bridge
from bridge.storage import bucket_upload
from bridge.storage.connections import client_of
from bridge.storage.paths import locate
from tests.network import isolated
from tests.storage.servers import DENIED, KEY, PROXY_PORT, SECRET, Server, hooked, requests_of, require_server
from tests.support import assert_holds, write

LARGE = np.random.default_rng(0).bytes(11 << 20)
VALUES = {"w": np.arange(6.0)}


def receipt_for(file, data):
    with file.upload(file.parent / "scratch") as upload:
        upload.write(data[:1000])
        upload.write(data[1000:])
    return upload.receipt


def objects_of_any_size_arrive_whole(server):
    for size in (0, 5, 100_000, len(LARGE)):
        file = locate(f"{server.url}/sizes/{size} é+%20")
        receipt = receipt_for(file, LARGE[:size])
        assert file.version() is None
        assert file.complete(receipt)
        assert server.get(file.key) == file.read() == LARGE[:size]
        assert file.size() == size and file.head() == LARGE[: min(size, 512)]
        assert file.parent.files()[file.name] == file.version()
        with pytest.raises(bridge.DamagedError, match=f"truncated to {size:,} bytes"):
            file.read_range(size, 1)
    assert file.copy_to(file.parent / "copy") and server.get("sizes/copy") == LARGE
    assert not (file.parent / "none").copy_to(file)
    file.parent.remove()
    assert not server.keys("sizes/")


def an_upload_that_fails_leaves_nothing(server):
    file = locate(f"{server.url}/failed/file")
    file.discard(receipt_for(file, LARGE[:100_000]))
    with pytest.raises(ZeroDivisionError), file.sink() as sink:
        sink.write(LARGE)
        sink.write(1 / 0)
    assert not server.unfinished() and not server.keys("failed/")


def changes_are_conditional(server):
    file = locate(f"{server.url}/conditional")
    assert file.publish(b"first", None) and not file.publish(b"first", None)
    first = file.version()
    assert file.publish(b"second", first) and not file.publish(b"late", first)
    receipts = [receipt_for(file, LARGE[n : n + 100_000]) for n in range(3)]
    assert not file.complete(receipts[0], None)
    assert not file.complete(receipts[1], first)
    assert server.get("conditional") == b"second"
    assert file.complete(receipts[2], file.version())
    assert server.get("conditional") == LARGE[2:100_002]
    for receipt in receipts[:2]:
        file.discard(receipt)
    file.remove_version(first)
    assert server.keys("conditional")
    file.remove_version(file.version())
    assert not server.keys("conditional")


def failed_requests_are_sent_again(server):
    """The first answer to each is lost, is cut short, or says to slow down."""
    seen = set()

    def unreliable(request, forward):
        kind = (request.method, request.key, str(request.query.get("partNumber")), request.headers["Range"])
        if kind in seen or request.method == "HEAD" or "uploads" in request.query:
            return forward()
        seen.add(kind)
        status, headers, data = forward()
        if request.method == "GET":
            return status, headers, data[: len(data) // 2]
        return 503, [], b"<Error><Code>SlowDown</Code></Error>"

    hooked(unreliable)
    small, large = locate(f"{server.url}/again/small"), locate(f"{server.url}/again/large")
    assert small.publish(b"ours", None)
    assert large.complete(receipt_for(large, LARGE), None)
    assert large.read() == LARGE


def a_throttled_range_holds_up_no_other(server):
    """The first range is told to slow down until the others have come, and each of those is cut short once."""
    values = {"w": np.frombuffer(LARGE, np.uint8)}
    checkpoint = bridge.open(write(f"{server.url}/throttled.safetensors", values, "safetensors"))
    cut, answered, refusals = set(), [], []

    def throttling(request, forward):
        span = request.headers["Range"]
        start, last = map(int, span.removeprefix("bytes=").split("-"))
        if start < 1000 and not (answered and max(answered) > len(LARGE)):
            refusals.append(span)
            return 503, [], b"<Error><Code>SlowDown</Code></Error>"
        status, headers, data = forward()
        if start >= 1000 and span not in cut:
            cut.add(span)
            return status, headers, data[: len(data) // 2]
        answered.append(last)
        return status, headers, data

    hooked(throttling)
    assert checkpoint["w"].read().tobytes() == LARGE
    assert refusals and len(cut) > 1


def a_size_takes_one_request(server):
    server.put("sized", LARGE[:70_000])
    assert [request.method for request in requests_of(locate(f"{server.url}/sized").size)] == ["HEAD"]


def a_copy_past_the_limit_goes_in_parts(server):
    from bridge.storage import s3_client  # not before HOME is set, where botocore then looks for tokens

    server.put("original", LARGE)
    s3_client._LARGEST_COPY = s3_client._COPIED_PART = 6 << 20
    too_large = (400, [], b"<Error><Code>InvalidRequest</Code></Error>")
    hooked(lambda request, forward: too_large if request.method == "PUT" and not request.query else forward())
    assert locate(f"{server.url}/original").copy_to(locate(f"{server.url}/in parts"))
    assert server.get("in parts") == LARGE


def signatures(server):
    """Those of a save and a load, which must pass the proxy."""
    path = f"{server.url}/signed/{os.urandom(4).hex()}.safetensors"
    made = requests_of(lambda: assert_holds(bridge.open(write(path, VALUES, "safetensors")), VALUES))
    assert {"PUT", "GET"} <= {request.method for request in made}
    return [request.headers["Authorization"] for request in made]


def profiles_and_rotated_keys_are_used(server, folder):
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        del os.environ[name]
    config, keys = Path(folder, "config"), Path(folder, "keys")
    os.environ.update(AWS_CONFIG_FILE=str(config), AWS_SHARED_CREDENTIALS_FILE=str(keys), AWS_PROFILE="team")
    endpoint = f"endpoint_url = http://127.0.0.1:{PROXY_PORT}\n"
    config.write_text(f"[profile team]\n{endpoint}")
    for key in ("BEFORE", "AFTERWARDS"):
        keys.write_text(f"[team]\naws_access_key_id = {key}\naws_secret_access_key = secret\n")
        assert all(f"Credential={key}/" in text for text in signatures(server))

    keys.unlink()
    given = Path(folder, "given.py")
    given.write_text(f"print({json.dumps({'Version': 1, 'AccessKeyId': 'PROCESS', 'SecretAccessKey': 'secret'})!r})")
    config.write_text(f"[profile team]\n{endpoint}credential_process = {sys.executable} {given}\n")
    assert all("Credential=PROCESS/" in text for text in signatures(server))


def workload_identity_and_sso_are_used(server, folder):
    """moto stands for STS, and the hook for the portal of SSO."""
    import hashlib

    token = Path(folder, "token")
    token.write_text("a token")
    config = Path(os.environ["AWS_CONFIG_FILE"])
    start = f"[profile team]\nendpoint_url = http://127.0.0.1:{PROXY_PORT}\n"
    config.write_text(f"{start}role_arn = arn:aws:iam::123456789012:role/pod\nweb_identity_token_file = {token}\n")
    assert any(b"WebIdentityToken=a+token" in request.body for request in requests_of(locate(server.url).names))
    assert all("Credential=ASIA" in text for text in signatures(server))

    portal = "http://127.0.0.1/start"
    cached = Path(folder, ".aws/sso/cache", f"{hashlib.sha1(portal.encode()).hexdigest()}.json")
    cached.parent.mkdir(parents=True)
    cached.write_text(json.dumps({"accessToken": "logged in", "expiresAt": "2999-01-01T00:00:00Z"}))
    config.write_text(f"{start}sso_start_url = {portal}\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = r")
    role = {"accessKeyId": "SSO", "secretAccessKey": "secret", "sessionToken": "token", "expiration": 32 * 10**12}
    answer = (200, [], json.dumps({"roleCredentials": role}).encode())
    hooked(lambda request, forward: answer if request.key == "federation/credentials" else forward())
    locate(server.url).names()
    assert all("Credential=SSO/" in text for text in signatures(server))

    cached.unlink()
    config.write_text(config.read_text() + "\n")
    with pytest.raises(bridge.StorageError, match="s3://bucket.*SSO"):
        bridge.open(f"{server.url}/signed")


def no_metadata_server_is_asked(server):
    """The proxy stands for that server too."""
    del os.environ["AWS_PROFILE"], os.environ["AWS_EC2_METADATA_DISABLED"]
    proxy = f"http://127.0.0.1:{PROXY_PORT}"
    os.environ.update(AWS_ENDPOINT_URL=proxy, AWS_EC2_METADATA_SERVICE_ENDPOINT=proxy)
    server.bucket.put_object(Key="public", Body=b"for all", ACL="public-read")
    public = locate(f"{server.url}/public")

    os.environ["AWS_NO_SIGN_REQUEST"] = "yes"
    assert [(request.key, request.headers["Authorization"]) for request in requests_of(public.read)] == [
        ("public", None)
    ]
    del os.environ["AWS_NO_SIGN_REQUEST"]

    hooked(lambda request, forward: DENIED if request.key.startswith("latest/") else forward())
    assert public.read() == b"for all"  # with no credentials anywhere

    os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET)
    assert [request.key for request in requests_of(public.read)] == ["public"]


def what_a_killed_writer_left_can_be_found(server):
    folder = locate(f"{server.url}/killed")
    receipt_for(folder / "file", LARGE[:100_000])
    ((name, receipt),) = folder.unfinished_uploads()
    (folder / name).discard(receipt)
    assert not server.unfinished()


def a_forked_child_has_connections_of_its_own(server):
    parents = client_of("s3", "bucket")
    if (child := os.fork()) == 0:
        os._exit(client_of("s3", "bucket") is parents)
    assert os.waitpid(child, 0)[1] == 0 and client_of("s3", "bucket") is parents


def the_requester_pays(server):
    os.environ["AWS_REQUEST_PAYER"] = "requester"
    file = locate(f"{server.url}/paid")
    made = requests_of(lambda: (file.write(LARGE), file.read(), file.parent.names(), file.remove()))
    assert {request.headers["x-amz-request-payer"] for request in made} == {"requester"}


def the_buckets_own_region_is_used(server):
    moved = (301, [("x-amz-bucket-region", "eu-west-1")], b"<Error><Code>PermanentRedirect</Code></Error>")
    hooked(lambda request, forward: forward() if "/eu-west-1/" in request.headers["Authorization"] else moved)
    assert_holds(bridge.open(write(f"{server.url}/region", VALUES, "safetensors")), VALUES)


def run_checks(server, *checks):
    bucket_upload._ABORT_SECONDS = 60
    for check in checks:
        check(server)
        hooked()


def scenario_minio(folder):
    run_checks(
        Server("minio").behind_proxy(),
        objects_of_any_size_arrive_whole,
        an_upload_that_fails_leaves_nothing,
        changes_are_conditional,
        failed_requests_are_sent_again,
        a_throttled_range_holds_up_no_other,
        a_copy_past_the_limit_goes_in_parts,
    )


def test_conditions_parts_and_retries_on_minio(tmp_path):
    require_server("minio")
    isolated(scenario_minio, tmp_path)


def scenario_credentials(folder):
    os.environ["HOME"] = folder
    run_checks(
        Server("s3").behind_proxy(),
        a_size_takes_one_request,
        a_forked_child_has_connections_of_its_own,
        what_a_killed_writer_left_can_be_found,
        lambda server: profiles_and_rotated_keys_are_used(server, folder),
        lambda server: workload_identity_and_sso_are_used(server, folder),
        no_metadata_server_is_asked,
        the_requester_pays,
        the_buckets_own_region_is_used,
    )


def test_credentials_as_the_aws_command_finds_them(tmp_path):
    isolated(scenario_credentials, tmp_path)


def more_parts_than_one_compose_takes(server):
    bucket_upload.PART_BYTES = 1000
    locate(f"{server.url}/composed").write(LARGE[:33_500])
    assert server.get("composed") == LARGE[:33_500] and not server.unfinished()


def conditions_are_sent(server):
    """The emulator ignores them, so the hook refuses as GCS would."""
    file = locate(f"{server.url}/composed")
    generation = file.version().strip(b'"').decode()
    receipt = receipt_for(file, LARGE[:2500])
    conditions = []

    def refuses(request, forward):
        if "ifGenerationMatch" not in request.query:
            return forward()
        conditions.extend(request.query["ifGenerationMatch"])
        return 412, [], b"{}"

    hooked(refuses)
    assert not file.publish(b"new", None) and not file.complete(receipt, file.version())
    file.remove_version(file.version())
    pinned = file.pinned()
    pinned.look()
    with pytest.raises(bridge.DamagedError, match="changed after"):
        pinned.read_range(0, 10)
    assert conditions == ["0", generation, generation, generation]


def google_credentials_and_the_paying_project_are_used(server, folder):
    """A workload's token is exchanged at the proxy, which would also see a request for the metadata server."""
    proxy = os.environ.pop("STORAGE_EMULATOR_HOST")
    token, identity = Path(folder, "token"), Path(folder, "identity.json")
    token.write_text("a token")
    described = {"type": "external_account", "audience": "pool", "subject_token_type": "jwt"}
    described |= {"token_url": f"{proxy}/token", "credential_source": {"file": str(token)}}
    identity.write_text(json.dumps(described))
    os.environ.update(GOOGLE_APPLICATION_CREDENTIALS=str(identity), CLOUDSDK_BILLING_QUOTA_PROJECT="payer")
    os.environ.update(CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE=f"{proxy}/storage/v1/", GOOGLE_CLOUD_PROJECT="project")
    seen = set()

    def exchanges(request, forward):
        if request.key == "token":
            return 200, [], json.dumps({"access_token": "exchanged", "expires_in": 3600}).encode()
        seen.add((request.headers["Authorization"], *request.query["userProject"]))
        return forward()

    hooked(exchanges)
    assert_holds(bridge.open(write(f"{server.url}/paid", VALUES, "safetensors")), VALUES)
    assert seen == {("Bearer exchanged", "payer")}
    seen.clear()
    os.environ["CLOUDSDK_AUTH_DISABLE_CREDENTIALS"] = "true"
    assert_holds(bridge.open(f"{server.url}/paid"), VALUES)
    assert seen == {(None, "payer")}


def scenario_gcs(folder):
    os.environ.update(
        HOME=folder, GCE_METADATA_HOST=f"127.0.0.1:{PROXY_PORT}", GCE_METADATA_IP=f"127.0.0.1:{PROXY_PORT}"
    )
    run_checks(
        Server("gs").behind_proxy(),
        objects_of_any_size_arrive_whole,
        an_upload_that_fails_leaves_nothing,
        more_parts_than_one_compose_takes,
        conditions_are_sent,
        lambda server: google_credentials_and_the_paying_project_are_used(server, folder),
    )


def test_parts_conditions_and_credentials_on_gcs(tmp_path):
    isolated(scenario_gcs, tmp_path)
