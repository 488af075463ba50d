"""Titles, metadata, listing by recent activity, and what is done for one user."""

import json

import pytest

from support.daemon import Daemon
from support.stores import cli, on_hooked_disk
from support.summaries import user
from turnkeep import InvalidArgument, NotFound, Runtime, TooLarge, connect
from turnkeep.maintenance import doctor, export, gc


def recent(runtime, **options):
    return [entry.session_id for entry in runtime.sessions(order="recent", **options)]


def test_a_title_and_metadata_are_kept_changed_and_cleared(data):
    with Runtime(data) as runtime:
        runtime.session("s", title="Trip", metadata={"team": "a", "tags": [1]}).append(user("Hi"))
    with Runtime(data) as runtime:
        [entry] = runtime.sessions(order="recent")
        assert (entry.title, entry.metadata) == ("Trip", {"team": "a", "tags": [1]})
        entry.metadata["tags"].append(2)
        info = runtime.session("s").configure(title="Tour")
        assert (info.title, info.metadata) == ("Tour", {"team": "a", "tags": [1]})
        assert runtime.sessions(order="recent")[0].title == "Tour"
        runtime.session("s").configure(title=None, metadata=None)
        assert [(entry.title, entry.metadata) for entry in runtime.sessions()] == [(None, {})]


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"title": "x" * 1001}, TooLarge),
        ({"metadata": {"a": "x" * 16_384}}, TooLarge),
        ({"title": 5}, InvalidArgument),
        ({"metadata": {"a": object()}}, InvalidArgument),
        ({"metadata": {"a": float("nan")}}, InvalidArgument),
        ({"metadata": ["a"]}, InvalidArgument),
    ],
)
def test_a_bad_label_is_refused_by_name_and_changes_nothing(runtime, settings, error):
    session = runtime.session("s", title="Trip")
    before = session.info()
    with pytest.raises(error, match=next(iter(settings))):
        session.configure(**settings)
    assert session.info() == before


def test_the_order_follows_appends_by_any_runtime_and_nothing_else(data):
    with Runtime(data) as lister, Runtime(data) as second_lister:
        with Runtime(data) as writer:
            for id in "abc":
                writer.session(id).append(user("Hi"))
            expected = ["c", "b", "a"]
            for id in "abaacb":
                assert recent(lister) == expected
                writer.session(id).append(user("More " * 3000))
                expected = [id, *(other for other in expected if other != id)]
                assert recent(second_lister) == expected
            writer.session("a").commit().wait()
            writer.session("c").configure(title="Renamed")
        assert recent(lister) == ["b", "c", "a"]
        second_lister.session("a").delete()
        second_lister.session("a", title="Again").info()
        second_lister.session("b").fork("d")
        assert recent(lister) == ["d", "a", "b", "c"]
        second_lister.erase_user("default")
        second_lister.session("c").info()
        assert [(entry.session_id, entry.title) for entry in lister.sessions(order="recent")] == [("c", None)]
        assert doctor(lister).healthy


def test_a_warm_listing_reads_only_what_changed_and_only_the_next_append_pays(data):
    disk, runtime = on_hooked_disk(data)
    with runtime:
        for number in range(30):
            runtime.session(f"s{number}").append(user("Hi"))
        recent(runtime)
        touched = []
        disk.hook = lambda operation, path: touched.append(path)
        for _ in range(3):
            runtime.session("s7").append(user("More"))
        assert len([path for path in touched if path.endswith("/changes")]) == 1
        touched.clear()
        assert recent(runtime, limit=1) == ["s7"]
        assert {path.split("/")[-2] for path in touched} == {"default", "s7"}


def test_pages_and_filters_are_the_same_through_a_daemon(data):
    with Daemon(data) as daemon, connect(daemon.url) as client, Runtime(data) as runtime:
        for number in range(6):
            client.session(f"s{number}", metadata={"team": "a&é" if number % 2 else "b", "on": 1}).append(user("Hi"))
        for store in (client, runtime):
            wanted = {"team": "a&é"}
            assert recent(store, metadata=wanted, limit=2) == ["s5", "s3"]
            assert recent(store, metadata=wanted, limit=2, after="s3") == ["s1"]
            assert [entry.session_id for entry in store.sessions(metadata=wanted, after="s1")] == ["s3", "s5"]
            assert recent(store, metadata={"on": True}) == recent(store, user="nobody") == []
            with pytest.raises(NotFound, match="after"):
                recent(store, after="gone")
        erased = client.erase_user("default")
        assert (erased.sessions, erased.messages) == (6, 6)


def test_export_gc_and_erase_for_one_user(data):
    with Runtime(data) as runtime:
        for name in ("ada", "bob", "eve"):
            session = runtime.session("s", user=name, title=f"Of {name}", metadata={"team": name})
            session.append(user(f"{name} one") + user(f"{name} two"))
            session.commit(keep_recent_count=1).wait()
        [exported] = export(runtime, user="ada", format="openai")
        assert (exported["title"], exported["messages"]) == ("Of ada", user("ada one") + user("ada two"))
        assert [idle.user for idle in gc(runtime, "0s", user="eve", confirm=True).sessions] == ["eve"]
        assert runtime.erase_user("nobody").sessions == 0
    printed = cli("export", "--all", "--user", "ada", "--format", "openai", "--data", data).stdout
    assert json.loads(printed) == exported
    listed = cli("sessions", "--user", "bob", "--order", "recent", "--metadata", '{"team":"bob"}', "--data", data)
    assert "Of bob" in listed.stdout
    assert "1 session and 2 messages" in cli("erase", "bob", "--yes", "--data", data).stdout
