"""A store on a read-only mount can be read, and refuses a write clearly."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from support.stores import cli
from turnkeep import Runtime

READ = """
import json, sys
import turnkeep
from turnkeep.maintenance import backup, doctor

with turnkeep.Runtime(sys.argv[1], summarise=sys.argv[2] == "mounted") as runtime:
    found = {}
    for key in runtime.engine.store.keys():
        session = runtime.session(key.id, user=key.user, account=key.account)
        found[key.uri] = [
            list(session.history()),
            session.context().messages,
            [session.archive(archive.archive_id).messages for archive in session.archives()],
            [session.read_tool_result(result.tool_result_id).content for result in session.tool_results()],
            [hit.message_id for hit in session.search("the heron")],
            len(runtime.tasks(user=key.user, account=key.account)),
        ]
        assert runtime.sessions(order="recent", user=key.user, account=key.account)
    report = doctor(runtime)
    assert report.sessions == len(found)
    problems = [finding.what for finding in report.findings if finding.severity == "problem"]
    if sys.argv[2] == "mounted":
        backup(runtime, sys.argv[3])
        hello = {"role": "user", "content": "Hello"}
        for write in (
            lambda: session.append(hello),
            lambda: session.sync([hello]),
            lambda: session.rewind(None),
            lambda: session.configure(token_budget=1234),
            lambda: session.fork("copy"),
            session.delete,
            lambda: runtime.session("new").append(hello),
            lambda: runtime.erase_user(key.user, account=key.account),
            lambda: doctor(runtime, fix=True),
        ):
            try:
                write()
            except turnkeep.ReadOnly as error:
                assert "read-only" in error.message and not error.retryable
            else:
                raise AssertionError("a write was taken")
        assert list(session.history()) == found[key.uri][0]
print(json.dumps([found, problems]))
"""

MOUNT = 'mount --bind "$1" "$1" && mount -o remount,bind,ro "$1" && shift && exec "$@"'


def read(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def check_reads_the_same_when_mounted(data, tmp_path):
    mounted = ["unshare", "-m", "sh", "-c", MOUNT, "sh", str(data)]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True, check=False).returncode:
        pytest.skip("mounting is not allowed here")
    found, problems = read(*mounted, sys.executable, "-c", READ, data, "mounted", tmp_path / "copy")
    assert [found, problems] == read(sys.executable, "-c", READ, data, "plain")
    with Runtime(tmp_path / "copy", summarise=False) as copy:
        assert len(list(copy.engine.store.keys())) == len(found) > 0
    return found


def test_a_store_that_was_copied_in_mid_write_can_be_read(data, tmp_path):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    with Runtime(data) as runtime:
        session = runtime.session("s", tool_output_limit_chars=1000)
        session.append({"role": "user", "content": "Where is the heron?"}, ids=["question"])
        session.append({"role": "assistant", "tool_calls": [call]})
        session.append({"role": "tool", "tool_call_id": "c", "content": "reeds " * 2000})
        session.commit().wait()
    with Runtime(data, summarise=False) as runtime:
        runtime.session("s").append({"role": "user", "content": "And now?"})
        runtime.session("s").commit()
        runtime.session("s").append({"role": "user", "content": "Still there?"})
    folder = data / "users/default/default/sessions/s"
    (folder / ".lock").unlink()
    with open(folder / "messages.jsonl", "ab") as log:
        log.write(b'{"seq":6,"id":"half')
    [(history, context, archives, outputs, hits, tasks)] = check_reads_the_same_when_mounted(data, tmp_path).values()
    assert (len(history), len(archives), tasks) == (5, 2, 2)
    assert "Still there?" in str(context) and outputs[0].startswith("reeds") and hits[0] == "question"


@pytest.fixture
def older(data):
    """A store of format 1."""
    with tarfile.open(Path(__file__).parents[1] / "fixtures/format-1/store.tar.gz") as archive:
        archive.extractall(data, filter="tar")
    [marker] = data.rglob("format.json")
    return marker.parent


def test_a_store_of_format_1_can_be_read(older, tmp_path):
    check_reads_the_same_when_mounted(older, tmp_path)


def test_checking_and_backing_up_leave_a_store_to_the_release_that_wrote_it(older, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in older.rglob("*") if path.is_file()}

    before = contents()
    for command in (["doctor"], ["backup", tmp_path / "backup"], ["gc", "--older-than", "1s"]):
        done = cli(*command, "--data", older, "--json")
        assert json.loads(done.stdout)["sessions"], done.stderr
        assert contents() == before, command
    cli("doctor", "--fix", "--data", older)
    assert json.loads((older / "format.json").read_text()) == {"version": 2}
