"""Trains a recurrent policy with PPO, on rollouts whose episodes end at different steps.

    python examples/policy_update.py

The update runs the GRU over a whole rollout. PyTorch needs a call for each step there, to zero the
state wherever an episode starts. With `resets=` it is one call. At the end, both are timed.

The task needs memory: an episode shows one of four cues at its start, and asks for it at its end.
"""

import argparse
import copy
import timeit
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from rnnprims import cells
from rnnprims.torch import Recurrent

CUES, LONGEST_EPISODE = 4, 8
STEPS, ENVIRONMENTS, HIDDEN = 128, 8, 64
EPOCHS, CLIP = 4, 0.2


class Environments:
    """An observation is the cue, one-hot and only at the first step, and then 1 at the last."""

    def __init__(self) -> None:
        self.cue = self.steps_left = torch.zeros(ENVIRONMENTS, dtype=torch.int64)

    def observe(self) -> tuple[Tensor, Tensor]:
        """The observations, and the rows in which they start an episode."""
        starts = self.steps_left == 0
        self.cue = torch.where(starts, torch.randint_like(self.cue, CUES), self.cue)
        lengths = torch.randint_like(self.cue, 2, LONGEST_EPISODE + 1)
        self.steps_left = torch.where(starts, lengths, self.steps_left)
        shown = nn.functional.one_hot(self.cue, CUES) * starts[:, None]
        return torch.column_stack([shown, self.steps_left == 1]).float(), starts

    def act(self, actions: Tensor) -> Tensor:
        """The rewards: 1 for naming the cue at the last step."""
        self.steps_left = self.steps_left - 1
        return ((self.steps_left == 0) & (actions == self.cue)).float()


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory: nn.Module = Recurrent(cells.Gru(), CUES + 1, HIDDEN)
        self.actor, self.critic = nn.Linear(HIDDEN, CUES), nn.Linear(HIDDEN, 1)

    def forward(self, x: Tensor, h: Tensor, resets: Tensor) -> tuple[Categorical, Tensor, Tensor]:
        y, h = self.memory(x, h, resets=resets)
        return Categorical(logits=self.actor(y)), self.critic(y)[..., 0], h


class GruLoop(nn.Module):
    """The usual way, with the weights of one of our GRUs."""

    def __init__(self, ours: nn.Module) -> None:
        super().__init__()
        self.cell = nn.GRUCell(CUES + 1, HIDDEN)
        weights, order = ours.state_dict(), [1, 0, 2]  # torch.nn has the reset gate first
        by_gate = {
            "weight_ih": weights["weight_ih_l0"].unflatten(0, (3, HIDDEN))[order],
            "weight_hh": weights["weight_hh_l0"].unflatten(0, (3, HIDDEN))[order],
            "bias_ih": weights["bias_l0"][order],
            "bias_hh": nn.functional.pad(weights["bias_l0"][3:], (0, 0, 2, 0)),
        }
        self.cell.load_state_dict({name: value.flatten(0, 1) for name, value in by_gate.items()})

    def forward(self, x: Tensor, h: Tensor, resets: Tensor) -> tuple[Tensor, Tensor]:
        h, outputs = h[0], []
        for frame, goes_on in zip(x, ~resets[..., None], strict=True):
            h = self.cell(frame, h * goes_on)
            outputs.append(h)
        return torch.stack(outputs), h[None]


class Rollout(NamedTuple):
    """`h` enters the first step. All else is (STEPS, ENVIRONMENTS, ...)."""

    h: Tensor
    x: Tensor
    resets: Tensor
    actions: Tensor
    log_chances: Tensor
    rewards: Tensor
    values: Tensor


@torch.no_grad()
def collect(policy: Policy, environments: Environments, h: Tensor) -> tuple[Rollout, Tensor]:
    first, steps = h, []
    for _ in range(STEPS):
        x, resets = environments.observe()
        choice, values, h = policy(x[None], h, resets[None])
        actions = choice.sample()
        rewards = environments.act(actions[0])
        steps.append((x, resets, actions[0], choice.log_prob(actions)[0], rewards, values[0]))
    return Rollout(first, *map(torch.stack, zip(*steps, strict=True))), h


def loss_of(policy: Policy, rollout: Rollout) -> Tensor:
    """PPO's clipped loss. Only an episode's last action counts, so there is no discounting."""
    choice, values, _ = policy(rollout.x, rollout.h, rollout.resets)
    ratio = (choice.log_prob(rollout.actions) - rollout.log_chances).exp()
    advantages = rollout.rewards - rollout.values
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return (0.5 * (values - rollout.rewards).square() - gain)[rollout.x[..., -1] == 1].mean()


def compare(policy: Policy, rollout: Rollout) -> None:
    """Forward and backward over one rollout, both ways. The time is the best of five."""
    usual = copy.deepcopy(policy)
    usual.memory = GruLoop(policy.memory)
    for name, model in (("resets=", policy), ("a loop over nn.GRUCell", usual)):
        seconds = min(timeit.repeat(lambda m=model: loss_of(m, rollout).backward(), number=1))
        loss = loss_of(model, rollout).item()
        print(f"{name:24} loss {loss:.6f}, forward and backward in {1e3 * seconds:.1f} ms")


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("--rollouts", type=int, default=20)
    if (count := parser.parse_args(arguments).rollouts) < 1:
        parser.error(f"--rollouts: expected at least 1, found {count}")

    torch.manual_seed(0)
    policy, environments, h = Policy(), Environments(), torch.zeros(1, ENVIRONMENTS, HIDDEN)
    optimiser, scores = torch.optim.Adam(policy.parameters(), lr=1e-2), []
    for index in range(count):
        rollout, h = collect(policy, environments, h)
        scores.append((rollout.rewards.sum() / rollout.x[..., -1].sum()).item())
        print(f"rollout {index + 1:3}: {scores[-1]:.0%} of the cues recalled")
        for _ in range(EPOCHS):
            optimiser.zero_grad()
            loss_of(policy, rollout).backward()
            optimiser.step()
    compare(policy, rollout)
    return scores


if __name__ == "__main__":
    main()
