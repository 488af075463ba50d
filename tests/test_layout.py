"""The shape of the source. The rules on which layer may import which are in pyproject.toml."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def test_no_modules_import_one_another_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("turnkeep", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "turnkeep.core.store.interface" in imports["turnkeep.actors.archive"]
    imports["turnkeep"] = {"turnkeep.core.errors"}  # it loads its other names on first use
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))
