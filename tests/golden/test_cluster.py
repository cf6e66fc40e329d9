"""Today's nodes start from the recorded release's data directories, and keep its handshake and public output.

Most readers of stored files suppress decode errors, so each test checks that the recorded values arrived.
tests/cluster/test_stored.py covers `api-key`, which needs a public address, and the weight cache of release 0.1.
"""

import json
import re
import time
from types import SimpleNamespace

import msgspec
import pytest

from tests.golden.checkout import Checkout, read_golden
from tests.golden.cluster import GoldenCluster
from tests.golden.comparison import describe_structure, find_differences, find_missing_lines
from tests.support.harness import wait_until
from tests.support.paths import ROOT

API, STORED = read_golden("api"), read_golden("stored")
PAYLOADS = {name: list(map(bytes.fromhex, payloads)) for name, payloads in read_golden("handshake").items()}
OTHER_KEY = "0" * 32
"""The key of a model that the cluster does not have. It survives only in a file that was read."""


def find_file(files, prefix):
    """Return the parsed JSON of the first file in `files` whose name starts with `prefix`."""
    return json.loads(next(text for name, text in files.items() if name.startswith(prefix)))


def read_recorded(cluster, prefix):
    return find_file(
        {name: text.replace("$HOME", str(cluster.directory)) for name, text in STORED["files"].items()}, prefix
    )


def write_file(cluster, name, content):
    """Write text or JSON, and return the file's inode, which changes when a node replaces the file."""
    path = cluster.directory / name
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path.stat().st_ino


def wait_for_rewrite(cluster, name, old_inode):
    """Return the JSON with which a node replaces a file, or None if the node leaves the file alone."""
    path, deadline = cluster.directory / name, time.monotonic() + 20
    wait_until(lambda: path.stat().st_ino != old_inode or time.monotonic() > deadline)
    return json.loads(path.read_text()) if path.stat().st_ino != old_inode else None


def restore_listing(cluster):
    """Restore models.json with the signatures of today's files. Its models have no YAML files yet."""
    stored = read_recorded(cluster, "main/models.json")
    stat = (cluster.directory / "models").stat()
    signature = [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    write_file(cluster, "main/models.json", stored | {"stamps": {str(cluster.directory / "models"): signature}})


def restore_digests(cluster):
    """Restore the digest record, with today's signature of the model file. Return the record's name and inode."""
    record, stat = read_recorded(cluster, "main/digests/"), cluster.model_path.stat()
    record["stamp"] |= {"inode": stat.st_ino, "written": stat.st_mtime_ns, "changed": stat.st_ctime_ns}
    name = f"main/digests/{record['key'][:16]}-{stat.st_ino}"
    return name, write_file(cluster, name, record | {"key": OTHER_KEY})


def restore_speeds(cluster):
    """Restore speeds.json, with today's date and with this machine's runtime and CPU in its keys."""
    description = cluster.get_status()["nodes"][0]["devices"][0]["description"]
    prefix = f"{cluster.checkout.runtime_directory.name} CPU {description}"
    entries = {
        prefix + re.search(r" 1( prompts)?$", key)[0]: [time.time(), speed]
        for key, (_, speed) in read_recorded(cluster, "cache/speeds.json").items()
    }
    write_file(cluster, "cache/speeds.json", entries)


def restore_files(cluster):
    for name in ("token", "admin-key", "coordinator.key", "last-start.json", "models-folder"):
        write_file(cluster, f"main/{name}", STORED["files"][f"main/{name}"].replace("$HOME", str(cluster.directory)))
    write_file(cluster, "attic/worker.key", STORED["files"]["attic/worker.key"])
    write_file(cluster, "attic/paused", "")
    write_file(cluster, "attic/cached.json", {OTHER_KEY: read_recorded(cluster, "attic/cached.json").popitem()[1]})
    restore_listing(cluster)


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    """Run the recorded scenario on restored files, and return everything that the tests compare."""
    with GoldenCluster(Checkout(ROOT, tmp_path_factory.mktemp("golden"))) as cluster:
        result = SimpleNamespace(cluster=cluster)
        restore_files(cluster)
        result.printed_token = cluster.run_command("token")
        result.listing = json.loads(cluster.run_command("list --json --models-path models"))

        members_inode = write_file(cluster, "main/members.json", STORED["files"]["main/members.json"])
        digests_name, digests_inode = restore_digests(cluster)
        cluster.start_coordinator()
        result.members = wait_for_rewrite(cluster, "main/members.json", members_inode)
        result.digests = wait_for_rewrite(cluster, digests_name, digests_inode)

        result.payloads = {"main": cluster.dial_node("main", introduction=PAYLOADS["attic"][-1])}
        restore_speeds(cluster)
        cluster.start_worker()
        cluster.wait_for_worker_state("paused")
        result.payloads["attic"] = cluster.dial_node("attic", introduction=PAYLOADS["main"][-1])
        cluster.checkout.run("worker", "resume", "--data-dir", "attic")
        result.serving, result.status = cluster.observe_serving(), cluster.get_status()
        result.payloads["refusal"] = cluster.dial_node("main", secret="a wrong secret")
        cluster.observe_shutdown()
    return result


def test_token_and_last_start(observed):
    assert observed.printed_token == STORED["printed_token"]


def test_secrets_are_kept(observed):
    for name in ("main/token", "main/admin-key", "main/coordinator.key", "attic/worker.key"):
        assert observed.serving["files"][name] == STORED["files"][name]


def test_identities(observed):
    expected = [msgspec.msgpack.decode(PAYLOADS[name][-1])["card"]["id"] for name in ("main", "attic")]
    assert [node["id"] for node in observed.status["nodes"]] == expected


def test_stored_listing(observed):
    expected = read_recorded(observed.cluster, "main/models.json")["listing"]
    assert not find_differences(expected, observed.listing)


def test_stored_members(observed):
    assert not find_differences(find_file(STORED["files"], "main/members.json"), observed.members)


def test_stored_digests(observed):
    expected = find_file(STORED["files"], "main/digests/")
    assert (observed.digests["key"], observed.digests["digests"]) == (OTHER_KEY, expected["digests"])
    assert set(observed.digests["stamp"]) >= set(expected["stamp"]) and set(observed.digests) >= set(expected)


def test_stored_cache_inventory(observed):
    expected = find_file(STORED["files"], "attic/cached.json")
    inventory = find_file(observed.serving["files"], "attic/cached.json")
    assert inventory == expected | {OTHER_KEY: list(expected.values())[-1]}


def test_stored_speeds(observed):
    expected = [speed for _, speed in find_file(STORED["files"], "cache/speeds.json").values()]
    (member,) = find_file(observed.serving["files"], "main/members.json")["nodes"]
    (device,) = member["advert"]["devices"]
    assert [device["bytes_per_second"], device["products_per_second"]] == expected


def test_weight_file_names(observed):
    assert observed.serving["weights"] == STORED["weights"]


def test_stored_file_names(observed):
    expected, actual = (
        {re.sub(r"-[0-9a-f]+$", "", name) for name in files} for files in (STORED["files"], observed.serving["files"])
    )
    assert actual >= expected
    assert observed.serving["files"]["main/address"] == f"{observed.cluster.api_url}\n"
    assert observed.serving["files"]["main/models-folder"] == STORED["files"]["main/models-folder"]


@pytest.mark.parametrize("prefix", ["main/last-start.json", "main/members.json", "main/models.json", "main/running/"])
def test_written_file_structure(observed, prefix):
    expected, actual = (find_file(files, prefix) for files in (STORED["files"], observed.serving["files"]))
    lines = [line for line in describe_structure(expected) if not line.startswith("$.stamps.")]
    assert not find_missing_lines(lines, describe_structure(actual))


@pytest.mark.parametrize("name", PAYLOADS)
def test_handshake_messages(observed, name):
    """The encoding, tags, fields and field order are the release's. Only random and local values may differ."""
    for recorded, payload in zip(PAYLOADS[name], observed.payloads[name], strict=True):
        expected, actual = msgspec.msgpack.decode(recorded), msgspec.msgpack.decode(payload)
        for key in expected.keys() & {"nonce", "mac", "incarnation", "version", "reason"}:
            assert type(actual[key]) is type(expected[key])
            expected[key] = actual[key]
        for old, new in zip(*(each.get("card", {}).get("addresses", ()) for each in (expected, actual)), strict=True):
            old[1] = new[1]
        assert payload == msgspec.msgpack.encode(expected)


def test_coordinator_reports_version_mismatch(observed):
    old, new = (
        msgspec.msgpack.decode(payloads[-1])["version"] for payloads in (PAYLOADS["attic"], observed.payloads["main"])
    )
    expected = f"different versions: attic runs {old}, and main runs {new}."
    assert expected in observed.cluster.read_file("coordinator.log")


def test_worker_reports_version_mismatch(observed):
    old, new = (
        msgspec.msgpack.decode(payloads[-1])["version"] for payloads in (PAYLOADS["main"], observed.payloads["attic"])
    )
    expected = f"different versions: attic runs {new}, and main runs {old}."
    assert expected in observed.cluster.read_file("worker.log")


@pytest.mark.parametrize("source", API["responses"])
def test_json_structure(observed, source):
    assert not find_missing_lines(API["responses"][source], observed.cluster.responses[source])


def test_metric_names(observed):
    assert not find_missing_lines(API["metrics"], observed.serving["metrics"])


def test_openapi_operations(observed):
    expected, actual = (
        [f"{name} {line}" for name, lines in operations.items() for line in lines]
        for operations in (API["operations"], observed.serving["operations"])
    )
    assert not find_missing_lines(expected, actual)
