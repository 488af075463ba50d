import contextlib
import http.client
import io
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from support.cluster import OWNERS, ROOT_KEY, SHIPPED, haproxy, shards, users_of
from support.daemon import eventually
from turnkeep import connect
from turnkeep.cli import application
from turnkeep.core.errors import Conflict, NotServed
from turnkeep.core.store.files.layout import escape
from turnkeep.sharding.cluster import Remote
from turnkeep.sharding.slots import slot_of

NAMES = ["ada", "Ada Lovelace", "a,b", "a/b", "a+b?c+d", "100%", "%41", "%zz%4", "李雷", "مريم", "😀", "é" * 1024]
KEY_HOLDERS = [next(users_of(f"turnkeep-{number}", "holder")) for number in range(3)]


def turnkeep(*arguments):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as printed:
        patch.setenv("TURNKEEP_API_KEY", ROOT_KEY)
        application()(list(map(str, arguments)), standalone_mode=False)
    return printed.getvalue()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, program):
    binary, folder = program("haproxy"), tmp_path_factory.mktemp("cluster")
    with shards(folder, [{"key": f"key,of {user}", "user": user} for user in KEY_HOLDERS]) as daemons:
        urls = [daemon.url for daemon in daemons.values()]
        turnkeep("shards-assign", SHIPPED / "slots.map", *urls)
        with haproxy(binary, folder / "haproxy", daemons, turnkeep("shards-keys", folder / "keys.json")) as port:
            yield SimpleNamespace(daemons=daemons, urls=urls, port=port, url=f"http://127.0.0.1:{port}", folder=folder)


def send(port, headers, method="GET", path="/api/v1/system/status", key=ROOT_KEY):
    """Sends the headers' bytes as they are, repeated ones too."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.putrequest(method, path)
        for name, value in [*([("X-API-Key", key)] if key else []), *headers]:
            connection.putheader(name, value.encode())
        connection.endheaders()
        reply = connection.getresponse()
        return reply.status, json.loads(reply.read()) if "json" in reply.getheader("Content-Type") else None


def user_seen(cluster, headers, **more):
    """A daemon answers only for its own slots, so an answer shows that HAProxy chose as it would."""
    status, body = send(cluster.port, headers, **more)
    assert status == 200, (headers, body)
    return body["result"]["user"]


def holders(cluster, user, account="default"):
    folder = f"users/{escape(account)}/{escape(user)}"
    return [name for name, daemon in cluster.daemons.items() if (daemon.data / folder).exists()]


def test_haproxy_and_the_daemons_agree_however_a_name_is_sent(cluster):
    for account in NAMES:
        for user in NAMES:
            plain = [("X-OpenViking-Account", account), ("X-OpenViking-User", user)]
            encoded = [("X-Turnkeep-Account", quote(account)), ("x-turnkeep-user", quote(user, safe=""))]
            for headers in (plain, encoded, [plain[0], encoded[1]], [("X-OpenViking-User", "other"), *encoded]):
                assert user_seen(cluster, headers) == user
    for user in NAMES:
        assert user_seen(cluster, [("X-OpenViking-User", "first"), ("X-OpenViking-User", f" {user} ")]) == user
        assert user_seen(cluster, [("X-OpenViking-Account", user), ("X-OpenViking-User", "")]) == "default"
    assert user_seen(cluster, []) == "default"


def test_they_agree_on_careless_percent_encoding(cluster):
    pieces, chance = (
        ["%", "%2", "%25", "%2b", "%00", "%0A", "+", "?", "4", "g", " x", "é", "%C3%A9", "\\", '"'],
        random.Random(7),
    )
    for _ in range(300):
        name = "".join(chance.choices(pieces, k=chance.randint(1, 6)))
        status, body = send(cluster.port, [("X-Turnkeep-User", name)])
        assert status == 200 or "UTF-8" in body["error"]["message"], name


def test_a_users_own_key_finds_their_shard(cluster):
    for user in KEY_HOLDERS:
        key, decoy = f"key,of {user}", ("X-OpenViking-User", "somebody else")
        assert user_seen(cluster, [decoy], key=key) == user
        for spelling in (f"Bearer {key}", f"bearer   {key}"):
            assert user_seen(cluster, [("Authorization", spelling), ("X-API-Key", "")], key=None) == user
        assert user_seen(cluster, [("Authorization", f"Bearer {key}"), decoy]) == "somebody else"


def test_erasing_goes_to_the_shard_of_the_user_in_the_path(cluster):
    with connect(cluster.url, ROOT_KEY, account="a/c me", retry_seconds=0) as store:
        for user in NAMES:
            store.session("s", user=user).append({"role": "user", "content": "forget me"})
            assert holders(cluster, user, "a/c me") == [OWNERS[slot_of("a/c me", user)]]
            path = f"/api/v1/admin/accounts/a%2Fc%20me/users/{quote(user, safe='+')}"
            assert send(cluster.port, [("X-Turnkeep-User", "operator")], "DELETE", path)[0] == 200
            assert holders(cluster, user, "a/c me") == []


def test_a_daemon_refuses_users_that_are_not_its_own(cluster):
    user, wrong = next(users_of("turnkeep-1", "lost")), cluster.daemons["turnkeep-2"]
    with connect(wrong.url, ROOT_KEY, user=user, retry_seconds=0) as store:
        with pytest.raises(NotServed, match="not one of turnkeep-2's"):
            store.session("s").append({"role": "user", "content": "hello"})
        with pytest.raises(NotServed):
            store.erase_user(user)
    for path in ("/mcp", "/api/v1/search/find"):
        assert send(wrong.port, [("X-OpenViking-User", user)], "POST", path)[0] == 503
    assert send(wrong.port, [("X-OpenViking-User", user)], path="/health")[0] == 200
    assert holders(cluster, user) == []


def test_slots_are_changed_only_by_root_and_not_through_haproxy(cluster):
    path, daemon = "/api/v1/admin/shard/state", cluster.daemons["turnkeep-0"]
    assert send(daemon.port, [], "POST", path)[0] == 200
    assert send(daemon.port, [], "POST", path, key=f"key,of {KEY_HOLDERS[0]}")[0] == 403
    assert send(cluster.port, [], "POST", path)[0] == 403


def test_a_map_cannot_give_a_slot_a_second_shard(cluster, tmp_path):
    (tmp_path / "map").write_text("0:4095 turnkeep-0\n")
    with pytest.raises(Conflict, match="turnkeep-0 and the map disagree on slots 1366:4095"):
        turnkeep("shards-assign", tmp_path / "map", *cluster.urls)


def test_a_move_that_was_cut_short_is_cancelled(cluster, monkeypatch):
    user, route = next(users_of("turnkeep-2", "stayer")), ("--from", cluster.urls[2], "--to", cluster.urls[0])
    slot = slot_of("default", user)
    with connect(cluster.url, ROOT_KEY, user=user, retry_seconds=0) as store:
        store.session("s").append({"role": "user", "content": "hello"})
        monkeypatch.setenv("TURNKEEP_API_KEY", ROOT_KEY)
        begun = Remote(cluster.urls[2]).ask("leave", slot=slot, target="turnkeep-0")
        Remote(cluster.urls[0]).ask("expect", slot=slot, id=begun["id"], source="turnkeep-2")
        with pytest.raises(NotServed, match="is being moved"):
            store.erase_user(user)

        assert "taken back 1 slot" in turnkeep("shards-move", slot, *route, "--cancel")

        assert store.session("s").info().message_count == 1
    assert turnkeep("shards-map", *cluster.urls) in (SHIPPED / "slots.map").read_text()


class Load:
    """Each user appends and commits without a pause. Any error that the client lets through ends the test."""

    def __init__(self, url, users):
        self.url, self.acknowledged, self.stopping = url, dict.fromkeys(users, 0), threading.Event()

    @contextlib.contextmanager
    def running(self):
        with ThreadPoolExecutor(len(self.acknowledged)) as pool:
            self.writers = [pool.submit(self.write, user) for user in self.acknowledged]
            try:
                yield self
            finally:
                self.stopping.set()
        for writer in self.writers:
            writer.result()

    def write(self, user):
        with connect(self.url, ROOT_KEY, user=user, retry_seconds=120) as store:
            session = store.session("chat")
            for number in count():
                ids = session.append({"role": "user", "content": f"{user} says {number}"}).message_ids
                self.acknowledged[user] += 1
                if number % 10 == 9:
                    session.commit(up_to_message_id=ids[0])
                if self.stopping.is_set():
                    return

    def advance(self, users):
        goal = {user: self.acknowledged[user] + 15 for user in users}

        def reached():
            assert not [writer.exception() for writer in self.writers if writer.done()]
            return all(self.acknowledged[user] >= goal[user] for user in users)

        eventually(reached)


def test_under_load_a_crash_and_a_move_lose_nothing_and_fork_nothing(cluster):
    users = {name: list(islice(users_of(name, "writer"), 2)) for name in cluster.daemons}
    everybody, mover = [user for some in users.values() for user in some], users["turnkeep-0"][0]
    slot, crashing = slot_of("default", mover), cluster.daemons["turnkeep-1"]

    with Load(cluster.url, everybody).running() as load:
        load.advance(everybody)
        crashing.kill()
        load.advance(users["turnkeep-0"] + users["turnkeep-2"])
        impatient = connect(cluster.url, ROOT_KEY, user=users["turnkeep-1"][0], retry_seconds=0)
        with impatient, pytest.raises(NotServed, match="nothing was done"):
            impatient.session("chat").search("PRIVATE")
        crashing.start()
        load.advance(everybody)
        turnkeep("shards-move", slot, "--from", cluster.urls[0], "--to", cluster.urls[1])
        load.advance(everybody)
        renewed = turnkeep("shards-map", *cluster.urls)
        assert holders(cluster, mover) == ["turnkeep-1"]
        turnkeep("shards-move", slot, "--from", cluster.urls[1], "--to", cluster.urls[0])
        load.advance(everybody)

    assert renewed.startswith(f"0:{slot - 1} turnkeep-0\n{slot} turnkeep-1\n{slot + 1}:1365 turnkeep-0\n")
    with connect(cluster.url, ROOT_KEY) as store:
        for user, acknowledged in load.acknowledged.items():
            session = store.session("chat", user=user)
            assert [m["content"] for m in session.history()] == [f"{user} says {n}" for n in range(acknowledged)]
            assert not session.wait().gaps
            assert holders(cluster, user) == [OWNERS[slot_of("default", user)]]
        assert store.search(f"{mover} says", user=mover)
    log = (cluster.folder / "haproxy/log").read_text()
    assert "status=503 shard=turnkeep-1" in log
    assert "PRIVATE" not in log
