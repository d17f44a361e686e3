"""`bridge.steps`."""

from __future__ import annotations

from bridge.runs import step_choice
from bridge.runs.run import Run, ask, glance_at_all_steps
from bridge.storage.paths import PathLike, locate
from bridge.transfer import pending_saves


def steps(path: PathLike) -> list[int | float]:
    """Lists the finished steps of a run, whatever their formats.

    Args:
        path: The run's folder, local or in a bucket.

    Returns:
        The steps in ascending order, or an empty list where there is no run yet. They are integers, unless Flax
        was given a float for a step.

    Example:
        >>> bridge.steps("run")
        []
        >>> report = bridge.jax.save("run", {"w": np.ones(3)}, step=100)
        >>> bridge.steps("run")
        [100]
    """
    folder = locate(path)
    pending_saves.wait_for(folder)
    return ask(folder, _numbers)


def _numbers(run: Run) -> list[int | float]:
    if run.numbered:
        glance_at_all_steps(run.folder)
    run.look_at_every_step()
    heads = run.heads(say=lambda message: None)
    if not run.is_one_run(heads):
        raise step_choice.several(run.folder, sorted(head.text for head in heads))
    for head in heads:
        run.check_for_shards(head)
    return run.numbers()
