"""`Client.users`."""

import builtins
from typing import Any

from trouper.client.connection import Connection
from trouper.client.plain import plain
from trouper.errors import JobError
from trouper.v1 import job_service_pb2 as pb

_ROLES = [name.removeprefix("ROLE_").lower() for name, number in pb.Role.items() if number]
_PAGE = 1000


class Users:
    """A server's users, as dicts with the fields of its `User` message.

    The limits of a quota are `cpus`, `gpus`, `queued`, `priority`, `storage_bytes` and `job_seconds`. None is no limit.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def add(self, name: str, *, role: str = "member", **quota: float | None) -> str:
        """Gives the user's token, which can't be read again."""
        return str(self._connection.call("AddUser", name=name, role=_role(role), quota=_limits(quota)).token)

    def update(self, name: str, *, role: str | None = None, **quota: float | None) -> dict[str, Any]:
        """Changes the role and the limits that are given, and leaves the others."""
        unlimited = [limit for limit, value in quota.items() if value is None]
        fields: dict[str, Any] = {"role": role and _role(role), "quota": _limits(quota), "unlimited": unlimited}
        return plain(self._connection.call("UpdateUser", name=name, **fields).user)

    def renew_token(self, name: str = "") -> str:
        """Revokes a user's token, by default the caller's, and gives a new one."""
        return str(self._connection.call("RenewToken", name=name).token)

    def remove(self, name: str) -> None:
        """Revokes the user's token. The user's jobs stay, and go on."""
        self._connection.call("RemoveUser", name=name)

    def list(self, *, with_removed: bool = False) -> builtins.list[dict[str, Any]]:
        """Oldest first, each with the `use` that the user's jobs make now, and whether it `is_caller`."""
        response = self._connection.call("ListUsers", with_removed=with_removed)
        return [plain(user) | {"is_caller": user.name == response.caller} for user in response.users]

    def log(self, *, limit: int | None = None) -> builtins.list[dict[str, Any]]:
        """Who has changed which job or user, newest first."""
        return [plain(change) for change in self._connection.paged("ListChanges", "changes", _PAGE, limit)]


def _role(name: str) -> str:
    if str(name).lower() not in _ROLES:
        raise JobError(f"there is no role {name!r}; use {', '.join(_ROLES)}")
    return f"ROLE_{name.upper()}"


def _limits(quota: dict[str, float | None]) -> dict[str, float]:
    if unknown := quota.keys() - (names := pb.Quota.DESCRIPTOR.fields_by_name.keys()):
        raise JobError(f"a quota has no limit {min(unknown)!r}; use {', '.join(names)}")
    limits = {name: value for name, value in quota.items() if value is not None}
    for name, value in limits.items():
        try:
            pb.Quota(**{name: value})  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise JobError(f"the limit {name} can't be {value!r:.40}: {error}") from None
    return limits
