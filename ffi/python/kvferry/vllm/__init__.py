"""kvferry as a KV connector of vLLM. Load it with `"kv_connector_module_path": "kvferry.vllm"`."""

from ._version import require_vllm

require_vllm()

from ._connector import KvferryConnector  # noqa: E402

# Dynamo takes only the connector names that it lists. It speaks NIXL's request shape for this one, and vLLM ties none
# of NIXL's limits to it.
NeuronNixlConnector = KvferryConnector

__all__ = ["KvferryConnector", "NeuronNixlConnector"]
