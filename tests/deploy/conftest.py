import os
import shutil

import pytest


@pytest.fixture(scope="session")
def program():
    def find(name):
        if found := shutil.which(name, path=os.environ["PATH"] + os.pathsep + "/usr/sbin"):
            return found
        return (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")

    return find
