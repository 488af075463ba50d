"""`turnkeep mcp`."""

from turnkeep.cli import common


def mcp(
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
    data: common.Data = None,
    url: common.Url = None,
    user: common.User = common.DEFAULT,
    account: common.Account = common.DEFAULT,
) -> None:
    """Serve one user's sessions over MCP on stdio."""
    import asyncio

    from turnkeep.aio import AsyncSessions
    from turnkeep.mcp import serve_stdio

    settings = common.model_settings(locals()) | {"embedding_model": embedding_model}
    store = common.open_sessions(data, url, user, account, create=True, summarise=True, lasting=True, **settings)
    asyncio.run(serve_stdio(AsyncSessions(store)))


commands = [mcp]
