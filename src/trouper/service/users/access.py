"""Who makes a call, and whether their role allows it."""

import hmac
import time

import grpc

from trouper.service.jobs.errors import BadToken
from trouper.service.users.audit import Change
from trouper.service.users.directory import Directory
from trouper.service.users.user import BUILT_IN_ADMIN, Role, User

_SECONDS_BETWEEN_CHECKS = 1  # of a call that is still under way
# Any other call is for admins. Members may change only their own jobs, and renew only their own token.
_LEAST_ROLES = {
    **dict.fromkeys(("GetJob", "ListJobs", "WatchJob", "ReadJobLogs", "DownloadJob"), Role.VIEWER),
    **dict.fromkeys(("ListUsers", "RenewToken", "reflection"), Role.VIEWER),
    **dict.fromkeys(("SubmitJob", "CancelJob", "PauseJob", "ResumeJob", "DeleteJob"), Role.MEMBER),
}


class Authenticator:
    def __init__(self, token: str | None, users: Directory) -> None:
        """`token` is the server's own. Without one, every call is the admin's."""
        self._token, self._users, self.needs_tokens = token, users, token is not None

    def user_of(self, authorization: str) -> User:
        if self._token is None:
            return BUILT_IN_ADMIN
        scheme, _, given = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise BadToken(
                "this server needs a token; set TROUPER_TOKEN, or send the metadata `authorization: Bearer TOKEN`"
            )
        if hmac.compare_digest(given.strip().encode(errors="replace"), self._token.encode()):
            return BUILT_IN_ADMIN
        if user := self._users.with_token(given.strip()):
            return user
        raise BadToken("the token is wrong, or has been revoked; set TROUPER_TOKEN to one from an admin of the server")


class Call:
    """A call whose user may make it. The service's methods get it in place of gRPC's context."""

    def __init__(self, authenticator: Authenticator, method: str, context: grpc.ServicerContext) -> None:
        self._authenticator, self._method, self._context = authenticator, method, context
        self._authorization = str(dict(context.invocation_metadata()).get("authorization", ""))
        self._check()

    def is_active(self) -> bool:
        """Whether the client still waits. Like the next, it raises if the token has been revoked meanwhile."""
        self.check_again()
        return self._context.is_active()

    def check_again(self) -> None:
        if time.monotonic() - self._checked > _SECONDS_BETWEEN_CHECKS:
            self._check()

    def change(self, action: str, target: str, details: str = "") -> Change:
        return Change(user=self.user.name, action=action, target=target, details=details)

    def _check(self) -> None:
        self.user, self._checked = self._authenticator.user_of(self._authorization), time.monotonic()
        self.user.require_role(_LEAST_ROLES.get(self._method, Role.ADMIN), self._method)
