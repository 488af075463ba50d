import subprocess

import pytest

from support.chat import python


@pytest.mark.parametrize(
    ("adapter", "package", "extra"),
    [
        ("openai_agents", "agents", "openai-agents"),
        ("langchain", "langchain", "langchain"),
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
    ],
)
def test_an_adapter_without_its_framework_names_the_extra(adapter, package, extra):
    code = f"import sys; sys.modules['{package}'] = None; import turnkeep.adapters.{adapter}"
    assert f"turnkeep[{extra}]" in python(code, stderr=subprocess.PIPE).communicate()[1]
