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
OpenAIUpstream = Annotated[
    str | None,
    typer.Option(envvar="TURNKEEP_OPENAI_UPSTREAM", metavar="URL", help="Be a gateway to this OpenAI base URL."),
]
AnthropicUpstream = Annotated[
    str | None,
    typer.Option(envvar="TURNKEEP_ANTHROPIC_UPSTREAM", metavar="URL", help="Be a gateway to this Anthropic base URL."),
]
TokenBudget = Annotated[
    int | None,
    typer.Option(
        envvar="TURNKEEP_TOKEN_BUDGET", min=1, max=2**30, metavar="N", help="The gateway's. Default: each model's."
    ),
]
Workers = Annotated[
    int, typer.Option(envvar="TURNKEEP_WORKERS", min=1, max=32, metavar="N", help="Processes that serve requests.")
]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"],
    typer.Option(envvar="TURNKEEP_LOG_LEVEL", case_sensitive=False, help="debug logs every request."),
]


def serve(
    data: common.Data = None,
    host: Host = "127.0.0.1",
    port: Port = 1933,
    workers: Workers = 1,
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
    openai_upstream: OpenAIUpstream = None,
    anthropic_upstream: AnthropicUpstream = None,
    token_budget: TokenBudget = None,
    log_level: LogLevel = "info",
) -> None:
    """Run the daemon: the HTTP API, MCP, the inspector and the gateway."""
    from turnkeep.gateway.settings import GatewaySettings
    from turnkeep.server import daemon

    daemon.serve(
        host,
        port,
        workers,
        api_key,
        keys_file,
        log_level,
        GatewaySettings(openai_upstream, anthropic_upstream, token_budget),
        data=data,
        embedding_model=embedding_model,
        user_quota_bytes=user_quota_bytes,
        **common.model_settings(locals()),
    )


commands = [serve]
