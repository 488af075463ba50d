"""The kinds of item in the Responses API: which are calls, which answer them, and how the two are paired."""

from turnkeep.core.values import Json

# A call of any other kind is answered by "<kind>_output".
_ANSWERS = {"tool_search_call": "tool_search_output", "mcp_approval_request": "mcp_approval_response"}
TEXT_CALLS = {"function_call": "arguments", "custom_tool_call": "input"}
TEXT_OUTPUTS = (
    "function_call_output",
    "custom_tool_call_output",
    "apply_patch_call_output",
    "local_shell_call_output",
)

# What the model makes is tied to the reasoning before it by its id. These kinds may be sent without one.
ID_OPTIONAL = (*TEXT_CALLS, "shell_call", "apply_patch_call", "tool_search_call", "tool_search_output", "compaction")


def is_reference(item: Json) -> bool:
    """Whether it only names an item that the provider has stored. Such an item may leave out its type."""
    return bool(item.get("id")) and not item.get("type") and "role" not in item and "content" not in item


def answer_kind(kind: str) -> str:
    """The kind of item that answers a call of this kind."""
    return _ANSWERS.get(kind, f"{kind}_output")


def id_key(item: Json) -> str:
    """The field by which a call and its output are paired."""
    match item["type"]:
        case "mcp_approval_request":
            return "id"
        case "mcp_approval_response":
            return "approval_request_id"
        case "local_shell_call_output" if "call_id" not in item:
            return "id"
    return "call_id"


def is_call(item: Json) -> bool:
    """Whether the host must answer it. The provider runs the other tools itself."""
    kind = item.get("type") or ""
    if kind in TEXT_CALLS or kind == "mcp_approval_request":
        return True
    return kind.endswith("_call") and bool(item.get("call_id")) and item.get("execution") != "server"


def is_output(item: Json) -> bool:
    kind = item.get("type") or ""
    if kind in TEXT_OUTPUTS or kind == "mcp_approval_response":
        return True
    answers = kind.endswith("_call_output") or kind == "tool_search_output"
    return answers and bool(item.get("call_id")) and item.get("execution") != "server"
