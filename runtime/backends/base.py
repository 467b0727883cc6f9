"""The interface of an inference backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

from runtime.common.types import Density, Frame

BackendT = TypeVar("BackendT", bound="Backend")


class Backend(ABC):
    """Runs one network on frames, each at its current size."""

    in_flight = 1
    """The number of frames that can be processed concurrently. If it is 1, `submit_frame` is synchronous."""

    @abstractmethod
    def submit_frame(self, frame: Frame) -> Callable[[], Density]:
        """Start inference on `frame`, whose memory the caller may reuse as soon as this method returns.

        The returned callable waits for the inference, and returns a density map that the caller owns.
        """

    @abstractmethod
    def close(self) -> None: ...

    def predict_density(self, frame: Frame) -> Density:
        return self.submit_frame(frame)()

    def predict_count(self, frame: Frame) -> float:
        return float(self.predict_density(frame).sum())

    def __enter__(self: BackendT) -> BackendT:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
