"""The users in the store. It holds only hashes of their tokens, which are too long and random to guess."""

import hashlib
import re
import secrets
from collections.abc import Callable, Iterable
from functools import partial

from trouper.errors import JobError
from trouper.service.jobs.backend import Write
from trouper.service.jobs.database import Database, hashed
from trouper.service.jobs.errors import NoSuchUser, UserExists
from trouper.service.jobs.record import ADMIN
from trouper.service.users.audit import AuditLog, Change
from trouper.service.users.user import Quota, Role, User

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")


class Directory:
    def __init__(self, database: Database, audit: AuditLog) -> None:
        self._database, self._audit = database, audit

    def with_token(self, token: str) -> User | None:
        digest = _digest(token)
        if (name := self._database.cell(f"token/{digest}")) is None:
            self._database.require_intact()
            return None
        return next((user for user in self._named([name]) if user.token_sha256 == digest), None)

    def all(self) -> list[User]:
        """Oldest first, with those that have been removed."""
        return self._named(self._database.items("users"))

    def quotas(self, names: Iterable[str]) -> dict[str, Quota]:
        names = list(names)
        return dict.fromkeys(names, Quota()) | {user.name: user.quota for user in self._named(names)}

    def add(self, name: str, role: Role, quota: Quota, change: Change) -> tuple[User, str]:
        """Gives the user and the token. One who was removed and is added again owns the old jobs."""
        if not _NAME.fullmatch(name):
            raise JobError(
                f"a user's name has up to 64 ASCII letters, digits and any of . _ @ -, with a letter or a digit first, "
                f"and {name!r:.80} does not"
            )
        token = _new_token()

        def rule(old: User | None) -> User:
            if name.lower() == ADMIN or (old and old.token_sha256 not in ("", _digest(token))):
                raise UserExists(
                    f"there is a user {old.name if old else ADMIN} already; choose another name, or replace a user's "
                    "token with `trouper users token`"
                )
            new = old or User(name=name, created=self._database.now(), number=self._database.count("users") + 1)
            return new.but(role=role, quota=quota, token_sha256=_digest(token))

        return self._change(name, rule, change), token

    def update(self, name: str, rule: Callable[[User], User], change: Change) -> User:
        """The user may have been removed, since the quota still holds for any jobs that are left."""

        def of_existing(old: User | None) -> User:
            if name.lower() == ADMIN:
                raise JobError(f"{ADMIN} stands for the server's own token, which only its operator can change")
            if not old:
                raise NoSuchUser(name)
            return rule(old)

        return self._change(name, of_existing, change)

    def renew_token(self, name: str, change: Change) -> tuple[User, str]:
        token = _new_token()
        return self.update(name, partial(_with_digest, _digest(token)), change), token

    def remove(self, name: str, change: Change) -> None:
        self.update(name, partial(_with_digest, ""), change)

    def _change(self, name: str, rule: Callable[[User | None], User], change: Change) -> User:
        """Its entry in the audit log comes first, so that any other change from then on spoils the write."""
        while True:
            self._audit.add(write := Write(uses_reserve=True), change)  # Even a full store can revoke a token.
            raw = self._database.cell(cell := _cell(name))
            old = User.model_validate_json(raw) if raw else None
            if (new := rule(old)) == old:
                return new
            write.expected[cell], write.cells[cell] = raw, new.model_dump_json()
            if old and old.token_sha256:
                write.cells[f"token/{old.token_sha256}"] = None
            if new.token_sha256:
                write.cells[f"token/{new.token_sha256}"] = new.name
            write.added.append(("users", new.number, new.name))
            if self._database.write(write):
                self._database.settle()
                return new

    def _named(self, names: Iterable[str]) -> list[User]:
        return [User.model_validate_json(raw) for raw in self._database.cells([_cell(name) for name in names]) if raw]


def _with_digest(digest: str, user: User) -> User:
    if user.is_removed:
        raise NoSuchUser(user.name)
    return user.but(token_sha256=digest)


def _cell(name: str) -> str:
    """Names that differ only in case are one user's."""
    return f"user/{hashed(name.lower())}"


def _new_token() -> str:
    return f"trouper-{secrets.token_hex(32)}"


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
