"""Connects vLLM's record of routed experts, which only its GPU runner feeds, to its CPU runner."""

from typing import Any

import numpy as np
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.worker.cpu import standalone_model_runner


class RouteRecordingRunner(standalone_model_runner.StandaloneCPUModelRunner):
    """The CPU runner, with the calls to the connector that the GPU runner makes at the same points."""

    connector: Any = None

    def initialize_kv_cache(self, kv_cache_config: Any, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(kv_cache_config, *args, **kwargs)
        if self.vllm_config.aux_output_config.enabled:
            self.connector = get_aux_output_connector(self.model, self.vllm_config)
            self.connector.initialize_output_storage(kv_cache_config)

    def update_requests(self, scheduler_output: Any) -> None:
        super().update_requests(scheduler_output)
        if self.connector:
            self.connector.begin_step(scheduler_output.aux_output_connector_metadata)

    def sample_tokens(self, grammar_output: Any) -> Any:
        state = self.execute_model_state
        pending = self.connector.prepare_output(state.input_batch) if self.connector and state else None
        if pending:
            pending.token_starts = pending.token_starts.copy()  # sampling moves the counters on
        output = super().sample_tokens(grammar_output)
        if pending:
            sampled = np.array([len(ids) for ids in output.sampled_token_ids])
            pending.enqueue_cpu_copy(sampled, np.zeros_like(sampled))
            output.aux_output_connector_output = pending.process_output()
        return output


def install() -> None:
    """Makes vLLM's CPU worker build this runner. No setting names the runner's class."""
    standalone_model_runner.StandaloneCPUModelRunner = RouteRecordingRunner
