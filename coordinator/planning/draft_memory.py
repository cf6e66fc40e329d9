"""The head's memory for speculative decoding. A hybrid model's state snapshots are counted with its layers instead."""

from coordinator.models.model import Model
from worker.engines.llama.native.graph_profile import BLOCK_PATTERN
from worker.protocol.layout import LOGICAL_BATCH_SIZE, ContextConfig
from worker.protocol.speculative import DraftMemory


def sum_mtp_weights(model: Model) -> int:
    """Return the size of the MTP layers in the model's own file, or 0 if they are not loaded."""
    if not (model.speculative_config and model.speculative_config.mtp_layers):
        return 0
    blocks = ((BLOCK_PATTERN.match(name), size) for name, (_, _, size) in model.metadata.tensor_locations.items())
    return sum(size for block, size in blocks if block and int(block[1]) >= model.metadata.speculative.layer_count)


def estimate_draft_memory(model: Model, config: ContextConfig, draft_size: DraftMemory) -> tuple[int, int]:
    """Return the draft's bytes in the head's RAM, and its bytes on the output device."""
    if (speculative := model.speculative_config) is None:
        return 0, 0
    in_ram = draft_size.host_compute_bytes
    on_output_device = sum_mtp_weights(model) + draft_size.cache_bytes + draft_size.compute_bytes
    if draft := model.draft:
        embeddings = draft.tensor_locations.get("token_embd.weight", (0, 0, 0))[2]
        in_ram += embeddings
        on_output_device += sum(size for _, _, size in draft.tensor_locations.values())
        on_output_device -= embeddings * (not draft.tied_output)
    # llama-server keeps several copies of a whole batch's hidden states while it passes them to the draft.
    batch_bytes = LOGICAL_BATCH_SIZE * model.metadata.speculative.hidden_size * 4
    layer_copies, slot_copies = 2 * len(speculative.target_layers), 3 + config.sequence_count
    copies = {"simple": 0, "mtp": slot_copies, "eagle3": layer_copies + slot_copies, "dflash": layer_copies + 1}
    return in_ram + copies[speculative.kind] * batch_bytes, on_output_device + batch_bytes * (speculative.kind == "mtp")
