"""`WindowCheckpoints` against a model of llama-server's checkpoint logic. The real engine has a test of its own."""

import random
from typing import NamedTuple

import pytest

from coordinator.serving.window_checkpoints import WindowCheckpoints
from worker.common.sequences import count_common_prefix

WINDOW_SIZE, BATCH_SIZE, MAX_CHECKPOINTS, MIN_STEP = 16, 512, 8, 256


class FakeCheckpoint(NamedTuple):
    token_count: int
    min_position: int


class FakeSlot:
    """A model of `server_prompt::get_reuse` and `create_checkpoint` that records each token with a short window."""

    def __init__(self, generator, reuse_probability):
        self.generator, self.reuse_probability = generator, reuse_probability
        self.tokens, self.checkpoints, self.damaged_positions = [], [], []
        self.min_position = self.computed_count = 0

    def reuse_cells_behind_window(self):
        self.min_position = max(self.min_position, len(self.tokens) - WINDOW_SIZE + 1)

    def find_start(self, prompt):
        shared_count = count_common_prefix(self.tokens, list(prompt))
        start = shared_count
        threshold = max(0, min(shared_count, len(prompt) - 1) - WINDOW_SIZE + 2)
        if shared_count and self.min_position >= threshold:
            start = 0
            for checkpoint in reversed(self.checkpoints):
                is_usable = checkpoint.min_position < threshold or checkpoint.min_position == 0
                if checkpoint.token_count - 1 <= shared_count and is_usable:
                    start = checkpoint.token_count - 1
                    self.min_position = max(checkpoint.min_position, checkpoint.token_count - WINDOW_SIZE)
                    break
        self.checkpoints = [saved for saved in self.checkpoints if saved.token_count <= min(start + 1, shared_count)]
        self.min_position = self.min_position if start else 0
        return min(start, len(prompt) - 1)

    def save_checkpoint(self, position):
        if len(self.checkpoints) + 1 >= MAX_CHECKPOINTS:
            retained = []
            for checkpoint in self.checkpoints:
                if not retained or checkpoint.token_count > retained[-1].token_count + MIN_STEP:
                    retained.append(checkpoint)
            self.checkpoints = retained
        self.checkpoints = [saved for saved in self.checkpoints if saved.token_count != position]
        self.checkpoints.append(FakeCheckpoint(position, self.min_position))

    def prefill(self, prompt):
        if self.generator.random() < self.reuse_probability:
            self.reuse_cells_behind_window()
        start = position = self.find_start(prompt)
        self.damaged_positions = [damaged for damaged in self.damaged_positions if damaged < start]
        self.damaged_positions += [start] * (self.min_position > max(0, start - WINDOW_SIZE + 1))
        while position < len(prompt):
            ends = (len(prompt) - BATCH_SIZE, len(prompt) - 4, len(prompt), position + BATCH_SIZE)
            end = min(boundary for boundary in ends if boundary > position)
            if position and len(prompt) < end + BATCH_SIZE:
                self.save_checkpoint(position)
            position = end
        self.tokens = list(prompt)
        self.computed_count += len(prompt) - start
        return start


async def send_prompt(slot, checkpoints, prompt, output_count):
    async def prefill_prefix(prefix):
        return slot.prefill(prefix)

    await checkpoints.prepare_slot(prompt, len(slot.tokens), prefill_prefix, may_rewind=True)
    checkpoints.record_prefill(slot.prefill(prompt), len(prompt))
    slot.tokens += [1] * output_count


@pytest.mark.parametrize("seed", range(4))
async def test_no_token_has_short_window(seed):
    generator = random.Random(seed)
    for _ in range(40):
        slot, checkpoints = FakeSlot(generator, reuse_probability=0.5), WindowCheckpoints()
        prompt = generator.choices(range(2, 9), k=generator.choice([30, 700, 1500]))
        for _ in range(30):
            await send_prompt(slot, checkpoints, prompt, generator.choice([0, 1, 6, 40]))
            assert slot.damaged_positions == []
            prompt = generator.choice([prompt, prompt, slot.tokens])
            prompt = prompt[: max(20, len(prompt) - generator.choice([0, 0, 0, 1, 2, 4, 5, 9, 100, 520]))]
            prompt = prompt + generator.choices(range(2, 9), k=generator.choice([0, 0, 1, 3, 4, 12, 510, 600]))


@pytest.mark.parametrize("suffix_length", [0, 20])
async def test_repeated_rewinds_stay_cheap(suffix_length):
    slot, checkpoints, prefix = FakeSlot(random.Random(0), reuse_probability=0), WindowCheckpoints(), [2] * 20_000
    for index in range(50):
        slot.reuse_cells_behind_window()
        await send_prompt(slot, checkpoints, prefix + [index] * suffix_length, 40)
    assert slot.computed_count < len(prefix) + 50 * 100
