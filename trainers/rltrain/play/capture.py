"""Records a policy's play, as demonstrations or as a GIF."""

from __future__ import annotations

import io
import math

import numpy as np
from PIL import Image

from rltrain.demos.demonstrations import Recording
from rltrain.errors import UserError
from rltrain.play.messages import Block, Rollout
from rltrain.play.playback import EpisodeLimit, Playback
from rltrain.specs import Actions, BehaviorSpec, Steps

MAX_FRAMES = 600
SMALLEST_SIDE = 240
FRAME_MILLISECONDS = 40


def record_episodes(playback: Playback, behavior: str, episodes: int) -> Recording:
    """Record the first `episodes` episodes to begin, joined as if one agent had played them all."""
    spec = playback.policies[behavior].policy.spec
    # By agent index: the steps of its current episode, or None if that episode is not being recorded.
    playing: dict[int, list[tuple[Steps, Actions[np.ndarray]]] | None] = {}
    done: list[list[tuple[Steps, Actions[np.ndarray]]]] = []
    limit = EpisodeLimit()
    for rollout in playback.ticks():
        limit.tick(len(done))
        if not (block := _block_of(rollout, behavior)):
            continue
        for slot in () if block.skipped is None else block.skipped.tolist():
            playing[slot] = None
        for slot in () if block.dropped is None else block.dropped.tolist():
            playing.pop(slot, None)
        for row in range(len(block.steps or ())):
            step, action = _row(block, row, spec)
            slot = int(step.agent[0])
            if slot not in playing:
                wanted = len(done) + sum(each is not None for each in playing.values()) < episodes
                playing[slot] = [] if wanted else None
            if (episode := playing[slot]) is not None:
                episode.append((step, action))
            if step.endings and playing.pop(slot):
                done.append(episode or [])
        if len(done) >= episodes:
            break
    steps, actions = zip(*(each for episode in done for each in episode), strict=True)
    return Recording(
        behavior, spec, Steps.concatenate(steps), Actions(*map(np.concatenate, zip(*actions, strict=True)))
    )


def _block_of(rollout: Rollout, behavior: str) -> Block | None:
    return next((each for each in rollout.blocks if each.behavior == behavior), None)


def _row(block: Block, row: int, spec: BehaviorSpec) -> tuple[Steps, Actions[np.ndarray]]:
    assert block.steps
    step = block.steps[np.array([row])]
    decision = row - block.steps.endings
    if block.decisions is None or decision < 0:
        return step, spec.actions.idle(step.mask)
    return step, Actions(*(column[decision : decision + 1] for column in block.decisions.env_action))


def frame_in(rendering: np.ndarray | None, block: Block | None, row: int = -1) -> np.ndarray | None:
    """Return a [H, W, 3] uint8 frame: the env's rendering or, without one, an agent's first camera."""
    if rendering is not None:
        return rendering
    images = [sensor[row] for sensor in (block.steps.observations if block and block.steps else ()) if sensor.ndim == 4]
    if not images:
        return None
    image = images[0] if images[0].dtype == np.uint8 else (images[0].clip(0, 1) * 255).astype(np.uint8)
    newest = image[-3:] if len(image) % 3 == 0 else image[[-1, -1, -1]]  # stacked frames are oldest first
    return newest.transpose(1, 2, 0)


def record_gif(playback: Playback, behavior: str, episodes: int) -> bytes:
    """Record one agent for `episodes` episodes, or `MAX_FRAMES` frames at most."""
    frames: list[Image.Image] = []
    followed = None
    limit = EpisodeLimit()
    for rollout in playback.ticks(with_frames=True):
        limit.tick(len(frames))
        block = _block_of(rollout, behavior)
        if not (block and block.steps):
            continue
        followed = block.steps.agent[-1 if block.steps.endings else 0] if followed is None else followed
        if not len(rows := np.flatnonzero(block.steps.agent == followed)):
            continue
        if (frame := frame_in(rollout.frame, block, rows[-1])) is None:
            raise UserError(
                f"There is nothing to make a GIF of: the env does not render to rgb_array, and '{behavior}' has no "
                "camera sensor. Record a .demo instead, or add a camera."
            )
        if block.steps.status[rows[0]]:
            episodes = episodes - 1
            followed = followed if len(rows) > 1 else None
        if episodes <= 0 or len(frames) >= MAX_FRAMES:
            break
        frames.append(enlarged(frame))
    file = io.BytesIO()
    frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=FRAME_MILLISECONDS, loop=0)
    return file.getvalue()


def enlarged(frame: np.ndarray) -> Image.Image:
    image = Image.fromarray(frame)
    factor = math.ceil(SMALLEST_SIDE / min(frame.shape[:2]))
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)
