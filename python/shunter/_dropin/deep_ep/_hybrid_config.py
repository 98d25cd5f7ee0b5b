"""The settings that callers of HybridEPBuffer read. None of them changes a call."""

from dataclasses import dataclass

from deep_ep._absent import TUNING, mark_absent


@dataclass(frozen=True)
class BufferConfig:
    """The sizes for which a HybridEPBuffer was made. It also takes calls that exceed them."""

    hidden_dim: int = 0
    max_num_of_tokens_per_rank: int = 0
    num_of_experts_per_rank: int = 0
    num_of_ranks_per_node: int = 0
    num_of_nodes: int = 0


@dataclass(frozen=True)
class HybridEpConfigInstance(BufferConfig):
    """The sizes of a call. Megatron-LM looks for `topk` here, to learn that a dispatch takes ids."""

    pad_multiple: int = 0
    topk: int = 0


@dataclass(frozen=True)
class Configurer:
    """The holder of a HybridEPBuffer's sizes."""

    buffer_config: BufferConfig = BufferConfig()


def _of_calls(call: str, *settings: str) -> list[str]:
    return [f"{setting}_{call}_api" for setting in settings]


_CHUNKS = "num_of_blocks", "num_of_tokens_per_chunk"
mark_absent(Configurer, TUNING, "get_default_config", "adjust_template")
mark_absent(
    BufferConfig,
    TUNING,
    *("is_valid", "token_data_type", "num_of_dispatch_chunks", "num_of_combine_chunks"),
    *(name for call in ("preprocessing", "dispatch", "combine") for name in _of_calls(call, *_CHUNKS)),
)
mark_absent(
    HybridEpConfigInstance,
    TUNING,
    *("num_of_blocks_permute", "num_of_blocks_unpermute", "num_of_threads_per_block_preprocessing_api"),
    *_of_calls("dispatch", "forward", "device_side_sync", "num_of_stages", "num_of_stages_permute_block"),
    *_of_calls("dispatch", "num_of_in_flight_s2g", "num_of_in_flight_s2g_permute_block"),
    *_of_calls("dispatch", "num_of_additional_in_flight_s2g"),
    *_of_calls("combine", "backward", "device_side_sync", "num_of_stages_g2s", "num_of_stages_s2g"),
    *_of_calls("combine", "num_of_tokens_per_group", "num_of_additional_in_flight_s2g"),
)
