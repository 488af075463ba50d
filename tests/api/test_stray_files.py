"""A file manager leaves files of its own in the folders that it shows. They must disturb nothing."""

import pytest

from support.chat import user
from turnkeep import Runtime, maintenance
from turnkeep.core.keys import UserKey


@pytest.mark.parametrize("name", [".DS_Store", "desktop.ini"])
def test_a_stray_file_in_every_folder_changes_no_answer(tmp_path, name):
    with Runtime(tmp_path, summarise=False) as runtime:
        session = runtime.session("s")
        session.append(user("walrus"))
        session.commit()
        for folder in [tmp_path, *filter(lambda path: path.is_dir(), tmp_path.rglob("*"))]:
            (folder / name).touch(0o600)
        runtime.engine.store.sweep()
        assert list(runtime.engine.store.users()) == [UserKey("default", "default")]
        for order in ("id", "recent"):
            assert [entry.session_id for entry in runtime.sessions(order=order)] == ["s"]
        assert [hit.snippet for hit in runtime.search("walrus")] == ["walrus"]
        assert [task.resource_id for task in runtime.tasks()] == ["s"]
        assert maintenance.doctor(runtime).sessions == 1
        assert runtime.redact("walrus").messages == 1
        assert runtime.erase_user("default").sessions == 1
        assert runtime.sessions() == []
