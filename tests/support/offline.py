"""For tests and benchmarks alike: no peer or SDK may fetch its tables, or report home."""

import os


def stay_offline():
    """Some read these as they are imported, so call it first."""
    os.environ.update(
        DO_NOT_TRACK="1",
        LANGSMITH_TRACING="false",
        LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        OPENAI_AGENTS_DISABLE_TRACING="1",
        OTEL_SDK_DISABLED="true",
        PYDANTIC_AI_NO_BANNER="1",
    )
