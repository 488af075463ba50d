"""Search over histories and memories."""

from turnkeep.actors.supervisor import Supervisor
from turnkeep.core.requests import SearchRequest
from turnkeep.core.results import Hit


class Searcher:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def search(self, account: str, user: str, request: SearchRequest) -> list[Hit]:
        raise NotImplementedError

    def forget_user(self, account: str, user: str) -> None:
        pass

    def close(self) -> None:
        pass
