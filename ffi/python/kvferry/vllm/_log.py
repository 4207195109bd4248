"""The connector's log."""

import logging

# Under vLLM's logger, so that it has the same handlers and level.
logger = logging.getLogger("vllm.kvferry")
