"""A model's memory: interpolated for any context configuration from a few dry runs, and measured for a layout."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from coordinator.models.model import Model
from coordinator.planner import engines
from coordinator.planner.inputs import ModelRequirements
from coordinator.planner.packing import DeviceKey
from coordinator.planner.plan import Plan
from coordinator.planning import dry_run, lora_memory, snapshot_config
from coordinator.planning.draft_memory import estimate_draft_memory, sum_mtp_weights
from coordinator.planning.dry_run import MemoryProfile
from coordinator.planning.memory_estimator import VOCABULARY_BYTES, MemoryEstimator
from coordinator.planning.tensor_slicing import SlicingProfiler
from worker.engines.llama import arguments, flags
from worker.protocol.layout import CPU, ContextConfig, EngineOptions, Layout
from worker.protocol.queries import AttentionKind, GraphProfile, ProjectorMemory, ProjectorQuery, TensorPartition
from worker.protocol.snapshots import SnapshotConfig
from worker.protocol.speculative import DraftMemory

_SMALL_CONTEXT, _LARGE_CONTEXT = 4096, 81920
_SAMPLE_SLOTS = 5  # four more sliding windows are a whole number of the blocks that a cache is rounded to
_MMAP_EMBEDDING_BYTES = 4 << 30  # llama.cpp maps a larger per-layer embedding table, and reads only single rows
_BYTES_PER_RANK = 16 << 20  # the engine's copies of its graphs, for each rank of a tensor split
_MAX_CACHE_ENTRIES = 64


class DryRunEstimator(MemoryEstimator):
    """Sizes from llama.cpp. Memory is linear in the context and in the slots, so three dry runs give every size."""

    def __init__(self, runtime: Path, model: Model, engine_options: EngineOptions) -> None:
        super().__init__(engine_options)
        self._runtime = runtime
        self.model = model
        self.is_measured = False
        self.slicing_profiler = SlicingProfiler(runtime, model.metadata)
        self._samples: dict[bool, list[MemoryProfile]] = {}
        """The profiles at a small context, a large context and many slots, keyed by whether attention is plain."""
        self._projector_memory: dict[bool, ProjectorMemory] = {}
        """Keyed in the same way."""
        self._exact_profiles: dict[ContextConfig, MemoryProfile] = {}
        self._compute_buffers: dict[tuple[Layout, ContextConfig], Counter[DeviceKey]] = {}
        self._sample_contexts = (_SMALL_CONTEXT, _LARGE_CONTEXT)
        if model.is_embedding:  # its batch is its whole context, so its graphs grow fast
            self._sample_contexts = (max(1, model.max_context // 4), max(2, model.max_context))

    @property
    def graph_profile(self) -> GraphProfile:
        """A sampled profile, for the properties that do not depend on the context configuration."""
        return next(iter(self._samples.values()))[0].graph_profile

    @property
    def copies_state_for_drafts(self) -> bool:
        """Whether the engine must copy a slot's whole recurrent state to the head before each speculative step."""
        return bool(self.model.speculative_config) and self.graph_profile.is_recurrent and not self.keeps_snapshots

    @property
    def embeddings_on_disk(self) -> bool:
        return self.graph_profile.host_weights.get("per_layer_token_embd.weight", 0) > _MMAP_EMBEDDING_BYTES

    async def measure_samples(self, attention: AttentionKind) -> None:
        """Run the dry runs for `attention`. This must finish before `get_requirements` is called with that kind."""
        small, large = (ContextConfig(context, attention=attention) for context in self._sample_contexts)
        many = replace(large, context_size=large.context_size // _SAMPLE_SLOTS or 1, slot_count=_SAMPLE_SLOTS)
        if (is_plain := attention == "plain") not in self._samples:
            self._projector_memory[is_plain] = await self._measure_projector(is_plain=is_plain)
            self._samples[is_plain] = await self._profile_configs([small, large, many])
        graph = self.graph_profile
        self._set_cache_kind(has_sliding_window=graph.sliding_window > 0, is_recurrent=graph.is_recurrent)
        self.keeps_snapshots = next(iter(self._samples.values()))[0].draft.snapshot_bytes > 0
        self.is_measured = True

    async def _measure_projector(self, *, is_plain: bool) -> ProjectorMemory:
        """Return the projector's memory. If it accepts over `MAX_IMAGE_TOKENS`, give the engine that limit."""
        if not self.model.mmproj:
            return ProjectorMemory()
        options, max_tokens = self.engine_options, arguments.MAX_IMAGE_TOKENS
        image_tokens = int(arguments.get_flag_value(options.arguments, "--image-max-tokens") or 0)
        query = ProjectorQuery(str(self.model.mmproj), is_plain, image_tokens, max_tokens)
        memory = await dry_run.measure_projector(self._runtime, query)
        if not image_tokens and memory.own_image_tokens > max_tokens:
            limit = ("--image-max-tokens", str(max_tokens))
            self.engine_options = replace(self.engine_options, arguments=(*options.arguments, limit))
        return memory

    async def measure_slicing(self) -> None:
        """Profile the tensor split. Until this finishes, `get_requirements` allows only a layer split."""
        context = self._build_context(ContextConfig(_SMALL_CONTEXT))
        await self.slicing_profiler.profile_slicing(self.graph_profile, context)

    async def get_partitions(self, layout: Layout, config: ContextConfig) -> dict[str, TensorPartition]:
        """Return the partition of each tensor that goes to the ranks. The result is empty for a layer split."""
        if not layout.shares:
            return {}
        partitions = await self.slicing_profiler.get_partitions(layout.shares, self._build_context(config))
        on_ranks = self._find_output_tensors() if layout.output_on_ranks else set()
        on_head = self.graph_profile.host_weights.keys() - on_ranks
        return {name: partition for name, partition in partitions.items() if name not in on_head}

    async def _profile_configs(self, configs: Sequence[ContextConfig]) -> list[MemoryProfile]:
        contexts = list(map(self._build_context, configs))
        profiles = await dry_run.profile_model(self._runtime, self.model.metadata, contexts, self.model.draft)
        for profile in profiles:
            lora_memory.add_lora_weights(self.model.adapters, profile.graph_profile)
        return profiles

    async def get_exact_profiles(self, configs: Sequence[ContextConfig]) -> list[MemoryProfile]:
        if len(self._exact_profiles) > _MAX_CACHE_ENTRIES:
            self._exact_profiles.clear()
        known = {config: self._exact_profiles[config] for config in configs if config in self._exact_profiles}
        if missing := [config for config in configs if config not in known]:
            known |= zip(missing, await self._profile_configs(missing), strict=True)
            self._exact_profiles |= known
        return [known[config] for config in configs]

    def _interpolate_bytes(self, config: ContextConfig, get_size: Callable[[MemoryProfile], int]) -> int:
        small, large, many = map(get_size, self._samples[config.attention == "plain"])
        small_context, large_context = self._sample_contexts
        token_count = config.context_size if self.is_embedding else config.kv_cache_tokens
        one_slot = small + (large - small) * (token_count - small_context) // (large_context - small_context)
        return max(0, one_slot + max(0, many - large) * (config.sequence_count - 1) // (_SAMPLE_SLOTS - 1))

    def _estimate_cache_bytes(self, config: ContextConfig, layer_index: int) -> int:
        size = self._interpolate_bytes(config, lambda sample: sample.graph_profile.layers[layer_index].cache_bytes)
        return size * config.slot_count if self.is_embedding else size

    def _list_cache_growth(self, config: ContextConfig) -> list[int]:
        """Return the bytes that each layer's cache gains between the samples with one slot and with many."""
        _, large, many = (sample.graph_profile.layers for sample in self._samples[config.attention == "plain"])
        return [after.cache_bytes - before.cache_bytes for before, after in zip(large, many, strict=True)]

    def _estimate_slot_bytes(self, config: ContextConfig) -> int:
        """Return the size of one slot's recurrent state and sliding window: the cache that one more slot adds."""
        _, large, many = (sample.draft for sample in self._samples[config.attention == "plain"])
        draft_growth = many.cache_bytes - large.cache_bytes - (many.snapshot_bytes - large.snapshot_bytes)
        return max(0, sum(self._list_cache_growth(config)) + draft_growth) // (_SAMPLE_SLOTS - 1)

    def estimate_checkpoint_bytes(self, layout: Layout, config: ContextConfig, node: str) -> int:
        """Return the bytes that `node` needs to keep one checkpoint for every slot."""
        growth = self._list_cache_growth(config)
        node_growth = max(0, sum(growth[index] for index in layout.get_layers(node)))
        share = layout.shares[layout.rpc_nodes.index(node)] / sum(layout.shares) if layout.shares else 1
        total_bytes = config.engine_count * config.per_engine.sequence_count * self._estimate_slot_bytes(config)
        return int(total_bytes * share * node_growth / max(1, sum(growth)))

    def build_snapshot_config(self, plan: Plan, partitions: Mapping[str, TensorPartition]) -> SnapshotConfig:
        if self.is_embedding:
            return SnapshotConfig()
        small, large, _ = (sample.graph_profile for sample in self._samples[plan.context_config.attention == "plain"])
        paged = snapshot_config.find_paged_tensors(large, _LARGE_CONTEXT)
        growth = sum(
            after.cache_bytes - before.cache_bytes for before, after in zip(small.layers, large.layers, strict=True)
        )
        return SnapshotConfig(
            paged_count=len(paged),
            shard_tensors=snapshot_config.select_shard_tensors(paged, plan, partitions),
            token_bytes=growth // (_LARGE_CONTEXT - _SMALL_CONTEXT),
            slot_bytes=self._estimate_slot_bytes(plan.context_config),
        )

    def _sum_head_weights(self) -> tuple[int, int]:
        """Return the size of the head's non-layer weights in RAM, and on the output device."""
        sizes = dict(self.graph_profile.host_weights)
        if self.embeddings_on_disk:
            del sizes["per_layer_token_embd.weight"]
        output = sum(sizes[name] for name in self._find_output_tensors())
        return sum(sizes.values()) - output, output

    def _find_output_tensors(self) -> set[str]:
        pattern = flags.get_output_pattern(tied=self.model.metadata.tied_output)
        return {name for name in self.graph_profile.host_weights if re.match(pattern, name)}

    def _estimate_host_bytes(self, config: ContextConfig) -> int:
        """Return the head's RAM for its non-layer weights, engine, draft and projector, less compute buffers."""
        vocabulary_size, slot_bytes = self.graph_profile.vocabulary_size, self._estimate_slot_bytes(config)
        size = self._estimate_engine_bytes(config, vocabulary_size, self.model.metadata.embedding_length, slot_bytes)
        size += vocabulary_size * VOCABULARY_BYTES * bool(self.model.draft)
        size += config.sequence_count * slot_bytes * self.copies_state_for_drafts
        size += self._projector_memory[config.attention == "plain"].host_bytes
        return size + self._estimate_draft_bytes(config)[0] + self._sum_head_weights()[0]

    def _estimate_draft_bytes(self, config: ContextConfig) -> tuple[int, int]:
        draft_size = DraftMemory(
            cache_bytes=self._interpolate_bytes(config, lambda sample: sample.draft.cache_bytes),
            compute_bytes=self._interpolate_bytes(config, lambda sample: sample.draft.compute_bytes),
            host_compute_bytes=self._interpolate_bytes(config, lambda sample: sample.draft.host_compute_bytes),
        )
        return estimate_draft_memory(self.model, config, draft_size)

    def _estimate_lora_compute(self, config: ContextConfig) -> tuple[int, int]:
        return lora_memory.estimate_compute_bytes(self.model.adapters, self._build_context(config))

    def _estimate_auxiliary_bytes(self, config: ContextConfig) -> int:
        size = self._projector_memory[config.attention == "plain"].device_bytes
        return size + self._estimate_draft_bytes(config)[1] + self._estimate_lora_compute(config)[1]

    def get_requirements(self, config: ContextConfig) -> ModelRequirements:
        requirements, slicing = super().get_requirements(config), self.slicing_profiler.slicing
        if requirements.slicing != slicing:  # `measure_slicing` may finish after the requirements are cached
            requirements = self._requirements[config] = dataclasses.replace(requirements, slicing=slicing)
        return requirements

    def _build_requirements(self, config: ContextConfig) -> ModelRequirements:
        model, graph, layers = self.model, self.graph_profile, self.graph_profile.layers
        auxiliary_bytes = sum(file.size for files in model.file_groups[1:] for file in files) + sum_mtp_weights(model)
        logits_bytes = self._estimate_logits_bytes(config, graph.vocabulary_size)
        head_compute = self._interpolate_bytes(config, lambda sample: sample.head_compute_bytes)
        compute = self._interpolate_bytes(
            config, lambda sample: sample.shard_compute_bytes + sample.graph_profile.work_buffer_bytes
        )
        return ModelRequirements(
            weight_bytes=tuple(layer.weight_bytes for layer in layers),
            expert_bytes=tuple(layer.expert_bytes for layer in layers),
            dense_read_bytes=tuple(layer.dense_read_bytes for layer in layers),
            expert_read_bytes=tuple(layer.expert_read_bytes for layer in layers),
            cache_bytes=tuple(self._estimate_cache_bytes(config, index) for index in range(len(layers))),
            compute_bytes=compute + self._estimate_lora_compute(config)[0],
            output_bytes=self._sum_head_weights()[1],
            output_extra_bytes=logits_bytes + self._estimate_auxiliary_bytes(config),
            host_bytes=max(0, head_compute - logits_bytes) + self._estimate_host_bytes(config),
            activation_bytes=4 * model.metadata.embedding_length,
            split_points=tuple(graph.split_points),
            head_file_bytes=sum(graph.host_weights.values()) + auxiliary_bytes,
            weights_key=model.weights_key,
            multiply_count=graph.multiplication_count,
            batches_overlap=not (model.speculative_config and model.speculative_config.kind != "simple"),
            allows_output_on_ranks=not model.draft,
        )

    async def measure_layout(self, layout: Layout, config: ContextConfig) -> Counter[DeviceKey]:
        """Return the bytes that llama.cpp would allocate for `layout`, by node ID and device name.

        The processes' overhead is not included.
        """
        (exact,) = await self.get_exact_profiles([config.per_engine])
        if layout.has_head_shard:
            memory = await self.measure_layout(replace(layout, has_head_shard=False), config.per_engine)
            weights = engines.sum_layer_weights(self.get_requirements(config), layout)
            compute_bytes = exact.shard_compute_bytes + exact.graph_profile.work_buffer_bytes
            return engines.scale_memory(memory, weights, layout, config.engine_count, compute_bytes)
        memory = await (self._measure_ranks if layout.shares else self._measure_stages)(layout, config, exact)
        output_bytes = 0 if layout.output_on_ranks else self._sum_head_weights()[1]
        memory[layout.head, CPU] += self._estimate_host_bytes(config)
        memory[layout.head, layout.output_device] += output_bytes + self._estimate_auxiliary_bytes(config)
        return memory

    async def _measure_ranks(self, layout: Layout, config: ContextConfig, exact: MemoryProfile) -> Counter[DeviceKey]:
        """Return the memory of a tensor split. Each rank's compute buffer is as large as that of an unsplit model."""
        partitions, rank_count = await self.get_partitions(layout, config), len(layout.shares)
        scratch = self.slicing_profiler.slicing.get_scratch_bytes(rank_count) if self.slicing_profiler.slicing else 0
        compute = max(exact.shard_compute_bytes, exact.head_compute_bytes * layout.output_on_ranks) + scratch
        if self.model.speculative_config and self.model.speculative_config.mtp_layers:  # sliced like any other layers
            compute += exact.draft.cache_bytes + exact.draft.compute_bytes
        head_bytes = exact.head_compute_bytes + rank_count * _BYTES_PER_RANK
        memory = Counter({(layout.head, CPU): head_bytes})
        for rank, stage in enumerate(layout.stages):
            slice_bytes = sum(partition.get_rank_bytes(rank) for partition in partitions.values())
            work_bytes = exact.graph_profile.work_buffer_bytes * (stage.device == CPU)
            memory[stage.node, stage.device] += slice_bytes + compute + work_bytes
        return memory

    async def _measure_stages(self, layout: Layout, config: ContextConfig, exact: MemoryProfile) -> Counter[DeviceKey]:
        graph, head = exact.graph_profile, layout.head
        if (layout, config) not in self._compute_buffers:
            if len(self._compute_buffers) > _MAX_CACHE_ENTRIES:
                self._compute_buffers.clear()
            self._compute_buffers[layout, config] = await dry_run.measure_compute_buffers(
                self._runtime, self.model.metadata, layout, graph.trailing_layers, self._build_context(config)
            )
        buffers = self._compute_buffers[layout, config]
        memory = buffers.copy()
        cpu_nodes = set()
        for stage in layout.stages:
            layers = graph.layers[stage.first_layer : stage.first_layer + stage.layer_count]
            in_ram = sum(layer.expert_bytes for layer in layers[: stage.experts_in_ram])
            memory[stage.node, stage.device] += sum(layer.weight_bytes + layer.cache_bytes for layer in layers) - in_ram
            memory[stage.node, stage.device] += self._estimate_lora_compute(config)[0]
            if stage.device == CPU or stage.experts_in_ram:
                memory[stage.node, CPU] += in_ram
                cpu_nodes.add(stage.node)
        for node in cpu_nodes:
            memory[node, CPU] += graph.work_buffer_bytes
        gpus = [device for device in layout.engine_devices if device[0] == head]
        if gpus and head in cpu_nodes:
            # In prefill, the head's first GPU also computes the CPU's layers, copying in one tensor at a time.
            memory[gpus[0]] += graph.max_tensor_bytes + max(0, exact.shard_compute_bytes - buffers[gpus[0]])
        return memory
