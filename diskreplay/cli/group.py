"""The group that every command joins when its module is imported."""

import click


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="diskreplay", message="diskreplay %(version)s")
def diskreplay() -> None:
    """Inspect, check, convert and repair stores of RL experience.

    A store is the folder that a ReplayBuffer keeps its rows in. Commands that only read a store
    work while another process writes to it.
    The exit status is 0 if all is well, 1 for bad data and 2 for bad usage.

    \b
    Examples:
      diskreplay record CartPole-v1 cartpole.replay --steps 10000
      diskreplay info cartpole.replay
      diskreplay check hopper.hdf5
      diskreplay view cartpole.replay
      diskreplay report cartpole.replay -o cartpole.html
    """
