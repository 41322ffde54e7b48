"""Actors send rollouts to a learner through a queue, and follow the weights that it publishes.

    python clients/examples/actors_and_learner.py --actors 2 --steps 150

The game is to name which of four numbers is the largest. The learner improves the policy from the
actors' rewards alone. The actors are unrelated processes, which know only the two names.
"""

import argparse
import subprocess
import sys

import torch
from torch import nn
from torch.distributions import Categorical

import shmtensor

POLICY = "examples/policy"
ROLLOUTS = "examples/rollouts"
CHOICES = 4
GAMES = 256


def act() -> None:
    """An actor: play with the newest policy, and send each batch of games to the learner."""
    with shmtensor.empty_parameters():
        skeleton = nn.Linear(CHOICES, CHOICES)
    follower = shmtensor.connect(label="actor").follow_module(POLICY, skeleton)
    rollouts: shmtensor.Queue[dict[str, object]] = shmtensor.Queue(ROLLOUTS)
    while True:
        states = torch.randn(GAMES, CHOICES)
        with follower.current() as (policy, entry), torch.no_grad():
            actions = Categorical(logits=policy(states)).sample()
        rewards = (actions == states.argmax(1)).float()
        rollouts.put(
            {"states": states, "actions": actions, "rewards": rewards, "version": entry.version}
        )


def learn(num_actors: int, steps: int) -> None:
    """The learner: start the actors, and publish a better policy after each rollout."""
    client = shmtensor.connect(label="learner")
    policy = nn.Linear(CHOICES, CHOICES)
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.1)
    client.put_module(POLICY, policy)
    # A short queue makes the actors wait, and so keeps their rollouts fresh.
    rollouts: shmtensor.Queue[dict[str, torch.Tensor]] = shmtensor.Queue(ROLLOUTS, maxsize=4)
    command = [sys.executable, __file__, "--as-actor"]
    actors = [subprocess.Popen(command) for _ in range(num_actors)]
    try:
        for step in range(1, steps + 1):
            rollout = rollouts.get(timeout=120)
            rewards = rollout["rewards"]
            choices = Categorical(logits=policy(rollout["states"]))
            optimizer.zero_grad()
            (choices.log_prob(rollout["actions"]) * (rewards.mean() - rewards)).mean().backward()
            optimizer.step()
            client.put_module(POLICY, policy)
            if step == 1 or step % 50 == 0:
                print(f"step {step}: version {rollout['version']} won {rewards.mean():.2f}")
    finally:
        for actor in actors:
            actor.kill()
            actor.wait()
        client.delete(POLICY)
        client.delete(ROLLOUTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--as-actor", action="store_true", help="be one actor, and not the learner")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.as_actor:
        act()
    else:
        learn(arguments.actors, arguments.steps)


if __name__ == "__main__":
    main()
