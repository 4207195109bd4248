"""An offload tier that loads within the step, as LMCache's connector does, and finds that its hit is gone."""

from dataclasses import dataclass

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata, SupportsHMA

CONFIG = {"kv_connector": "FailingTier", "kv_connector_module_path": __name__, "kv_role": "kv_both"}


@dataclass
class _Load(KVConnectorMetadata):
    blocks: set


class FailingTier(KVConnectorBase_V1, SupportsHMA):
    """It claims 64 tokens of any prompt of over 100."""

    _blocks = frozenset()

    def get_num_new_matched_tokens(self, request, computed):
        return 64 * (request.num_prompt_tokens > 100), False

    def update_state_after_alloc(self, request, blocks, tokens):
        if tokens:
            self._blocks = blocks.get_block_ids()[0][:1]

    def build_connector_meta(self, scheduled):
        load, self._blocks = _Load(set(self._blocks)), ()
        return load

    def start_load_kv(self, *_, **__):
        self._blocks = self._get_connector_metadata().blocks

    def get_block_ids_with_load_errors(self):
        failed, self._blocks = set(self._blocks), ()
        return failed

    def request_finished_all_groups(self, request, blocks):
        return False, None

    def _nothing(self, *_, **__):
        pass

    wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
