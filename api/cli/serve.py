"""`turnkeep serve`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from turnkeep.cli import common

Host = Annotated[
    str, typer.Option(envvar="TURNKEEP_HOST", metavar="ADDRESS", help="Any but loopback needs a key or a keys file.")
]
# No variable for it: Kubernetes sets TURNKEEP_PORT to a URL beside any Service that is named turnkeep.
Port = Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one, which the log names.")]
ApiKey = Annotated[
    str | None,
    typer.Option(envvar="TURNKEEP_API_KEY", metavar="KEY", help="The root key. The variable keeps it out of `ps`."),
]
KeysFile = Annotated[
    Path | None, typer.Option(envvar="TURNKEEP_KEYS_FILE", metavar="FILE", help="JSON with a key for each user.")
]
UserQuotaBytes = Annotated[
    int | None,
    typer.Option(envvar="TURNKEEP_USER_QUOTA_BYTES", min=1, metavar="N", help="The most that one user may store."),
]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"],
    typer.Option(envvar="TURNKEEP_LOG_LEVEL", case_sensitive=False, help="debug logs every request."),
]


def serve(
    data: common.Data = None,
    host: Host = "127.0.0.1",
    port: Port = 1933,
    api_key: ApiKey = None,
    keys_file: KeysFile = None,
    model: common.Model = None,
    model_url: common.ModelUrl = None,
    model_key: common.ModelKey = None,
    model_window: common.ModelWindow = None,
    model_options: common.ModelOptions = None,
    fallback_model: common.FallbackModel = None,
    fallback_model_window: common.FallbackModelWindow = None,
    fallback_model_options: common.FallbackModelOptions = None,
    extraction_token_budget: common.ExtractionTokenBudget = None,
    embedding_model: common.EmbeddingModel = None,
    user_quota_bytes: UserQuotaBytes = None,
    log_level: LogLevel = "info",
) -> None:
    """Run the daemon: the HTTP API, MCP and the inspector."""
    from turnkeep.server import daemon

    daemon.serve(
        host,
        port,
        api_key,
        keys_file,
        log_level,
        data=data,
        embedding_model=embedding_model,
        user_quota_bytes=user_quota_bytes,
        **common.model_settings(locals()),
    )


commands = [serve]
