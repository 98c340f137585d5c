"""The calls of JobService that concern users."""

import logging
import math
import threading
from typing import Any

from trouper.errors import JobError
from trouper.service import messages
from trouper.service.jobs.errors import BadField, WrongState
from trouper.service.jobs.record import MOST_PRIORITY
from trouper.service.jobs.store import Store
from trouper.service.tokens import MAKE_ONE
from trouper.service.users.access import Call
from trouper.service.users.standing import standings
from trouper.service.users.user import Quota, Role, User
from trouper.v1 import job_service_pb2 as pb

log = logging.getLogger(__name__)

_PAGE, _LARGEST_PAGE = 100, 1000


class UserCalls:
    def __init__(self, store: Store, needs_tokens: bool, changed: threading.Event) -> None:
        """It sets `changed` whenever a quota may have."""
        self._store, self._needs_tokens, self._wake = store, needs_tokens, changed

    def AddUser(self, request: pb.AddUserRequest, call: Call) -> pb.AddUserResponse:
        if not self._needs_tokens:
            raise WrongState(
                "this server has no token, so it takes every caller for its admin. To have users, start it with "
                f"TROUPER_TOKEN set to what this prints: {MAKE_ONE}"
            )
        role, limits = messages.role_of(request.role) or Role.MEMBER, _limits(request.quota)
        change = call.change("added user", request.name, _describe({"role": role, **limits}))
        user, token = self._store.users.add(request.name, role, Quota(**limits), change)
        log.info(str(change))
        return pb.AddUserResponse(user=messages.user(user), token=token)

    def UpdateUser(self, request: pb.UpdateUserRequest, call: Call) -> pb.UpdateUserResponse:
        if unknown := set(request.unlimited) - Quota.model_fields.keys():
            raise BadField("unlimited", f"takes {', '.join(Quota.model_fields)}, and not {min(unknown)!r:.40}")
        role, limits = messages.role_of(request.role), dict.fromkeys(request.unlimited) | _limits(request.quota)
        change = call.change("updated user", request.name, _describe(({"role": role} if role else {}) | limits))

        def rule(user: User) -> User:
            return user.but(role=role or user.role, quota=user.quota.but(**limits))

        user = self._store.users.update(request.name, rule, change)
        log.info(str(change))
        self._wake.set()
        return pb.UpdateUserResponse(user=messages.user(user))

    def RenewToken(self, request: pb.RenewTokenRequest, call: Call) -> pb.RenewTokenResponse:
        name = request.name or call.user.name
        if name.lower() != call.user.name.lower():
            call.user.require_role(Role.ADMIN, "RenewToken for another user")
        user, token = self._store.users.renew_token(name, change := call.change("renewed the token of user", name))
        log.info(str(change))
        return pb.RenewTokenResponse(user=messages.user(user), token=token)

    def RemoveUser(self, request: pb.RemoveUserRequest, call: Call) -> pb.RemoveUserResponse:
        self._store.users.remove(request.name, change := call.change("removed user", request.name))
        log.info(str(change))
        return pb.RemoveUserResponse()

    def ListUsers(self, request: pb.ListUsersRequest, call: Call) -> pb.ListUsersResponse:
        everyone = standings(self._store, self._store.running().jobs)
        found = (own for own in everyone if request.with_removed or not own.user.is_removed)
        return pb.ListUsersResponse(users=map(messages.user_with_use, found), caller=call.user.name)

    def ListChanges(self, request: pb.ListChangesRequest, call: Call) -> pb.ListChangesResponse:
        token = request.page_token
        if request.page_size < 0 or (token and not (token.isdecimal() and len(token) < 16)):
            raise JobError("page_size can't be negative, and page_token must be the next_page_token of another call")
        size = min(request.page_size or _PAGE, _LARGEST_PAGE)
        entries = self._store.audit.page(int(token) if token else None, size + 1)
        following = str(entries[size - 1].sequence) if entries[size:] else ""
        return pb.ListChangesResponse(changes=map(messages.change, entries[:size]), next_page_token=following)


def _limits(quota: pb.Quota) -> dict[str, Any]:
    limits = {field.name: value for field, value in quota.ListFields()}
    for name, value in limits.items():
        least, most = (-MOST_PRIORITY, MOST_PRIORITY) if name == "priority" else (0, 2**62)
        if not (math.isfinite(value) and least <= value <= most):
            raise BadField(f"quota.{name}", f"must be from {least} to {most}" if least else "must be 0 or more")
    return limits


def _describe(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={'none' if value is None else value}" for name, value in settings.items())
