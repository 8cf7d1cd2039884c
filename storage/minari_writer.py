"""Adding play to a Minari data set as it happens. Nothing is stored as JPEG."""

import dataclasses
import importlib
import time
from pathlib import Path
from typing import Any, Self

import gymnasium
import msgspec
import numpy as np

from glueq.glue.errors import BadInputError
from glueq.glue.gymnasium_spaces import to_gymnasium
from glueq.glue.messages import ACTION_MASK, Call
from glueq.glue.spaces import nest, stack_rows
from glueq.glue.user_arguments import parse_argument
from glueq.storage.demonstration_writer import FLUSH_SECONDS, Sight
from glueq.storage.demonstrations import Header, check_fits
from glueq.storage.files import writing
from glueq.storage.minari_reader import HEADER_KEY, LIFE_LOST, open_storage, own_header

MAX_EPISODE_BYTES = 2**30  # Minari takes an episode whole, so it waits in memory


class MinariWriter:
    """A context manager that makes the data set, or adds to it.

    An episode is written once it is over. One that the recording ends is marked as truncated.
    """

    def __init__(self, folder: Path, dataset_id: str, header: Header, player: str) -> None:
        self._folder, self._id, self._header, self._player = folder, dataset_id, header, player
        self._minari: Any = importlib.import_module("minari")
        self._storage: Any = None
        self._sights: list[Sight] = []
        self._episodes: list[Any] = []
        self._episode_bytes = 0
        self._written_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._folder.exists():
            self._storage = open_storage(self._folder)
            earlier = own_header(self._storage, self._id)
            if earlier is None:
                raise BadInputError(f"glueq did not record {self._id}, so it cannot add to it")
            check_fits(earlier, self._id, self._header.task, self._header.frame_skip)
        return self

    @property
    def is_full(self) -> bool:
        return self._episode_bytes > MAX_EPISODE_BYTES

    def add(self, sight: Sight) -> None:
        self._sights.append(sight)
        self._episode_bytes += sum(array.nbytes for array in sight.observation.values())
        if sight.call > Call.STEP:
            self._end_episode()
        if time.monotonic() - self._written_at > FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        episodes, self._episodes, self._written_at = self._episodes, [], time.monotonic()
        if not episodes:
            return
        with writing(self._folder):
            self._storage = self._storage or self._create()
            self._storage.update_episodes(episodes)

    def __exit__(self, *error: object) -> None:
        self._end_episode()
        self.flush()

    def _end_episode(self) -> None:
        sights, self._sights, self._episode_bytes = self._sights, [], 0
        if len(sights) < 2:
            return
        task, is_last = self._header.task, np.arange(2, len(sights) + 1) == len(sights)
        is_terminal = sights[-1].call == Call.END
        infos = {LIFE_LOST: np.array([each.life_lost for each in sights], bool)}
        if (masks := Sight.masks_of(sights)) is not None:
            infos[ACTION_MASK] = masks
        observations = stack_rows([each.observation for each in sights])
        actions = stack_rows([each.action for each in sights[:-1]])
        self._episodes.append(
            self._minari.data_collector.EpisodeBuffer(
                observations=nest(task.observations, observations),
                actions=nest(task.actions, actions),
                rewards=np.array([each.reward for each in sights[1:]], np.float64),
                terminations=is_last & is_terminal,
                truncations=is_last & (not is_terminal),
                infos=infos,
            )
        )

    def _create(self) -> Any:
        """`create_dataset_from_buffers` would make the environment again, and warn of much."""
        task, namespaces = self._header.task, self._minari.namespace
        namespace = self._id.rpartition("/")[0]
        if namespace and namespace not in namespaces.list_local_namespaces():
            namespaces.create_namespace(namespace)
        self._folder.mkdir(parents=True)
        storage = self._minari.dataset.minari_storage.MinariStorage.new(
            self._folder / "data",
            to_gymnasium(task.observations),
            to_gymnasium(task.actions),
            _environment_spec(self._header),
            jpeg_encoding=False,
        )
        storage.update_metadata(
            {
                "dataset_id": self._id,
                "minari_version": self._minari.__version__,
                "algorithm_name": self._player,
                "description": f"{task.name}, recorded by glueq",
                HEADER_KEY: msgspec.to_builtins(self._header),
            }
        )
        return storage


def _environment_spec(header: Header) -> Any:
    """For `recover_environment`. None unless Gymnasium alone makes what was played."""
    task = header.task
    specs = gymnasium.registry.values()  # an id without a version is the newest
    named = (each for each in specs if task.name in (each.id, each.id.rpartition("-v")[0]))
    spec = max(named, key=lambda each: each.version or 0, default=None)
    is_plain = not (task.applied or task.wrappers) and header.frame_skip == 1
    if spec is None or not is_plain or not isinstance(spec.entry_point, str):
        return None
    arguments = dict(map(parse_argument, task.arguments))
    step_limit = arguments.pop("max_episode_steps", spec.max_episode_steps)
    return dataclasses.replace(spec, kwargs=spec.kwargs | arguments, max_episode_steps=step_limit)
