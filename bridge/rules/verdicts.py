"""What a draft's check found, and the refusal of rules that it did not prove."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bridge.core.errors import RuleError, counted, screenful
from bridge.rules.rule_record import check_fields, texts

ACCEPT = "use rules.accept(), or --accept in the shell"


@dataclass(frozen=True)
class Verdict:
    """As much of a check as a rules file keeps: whether it passed, and what printing it showed."""

    ok: bool
    text: str

    @classmethod
    def of(cls, check: Any) -> Verdict:
        return cls(bool(check.ok), str(check))

    @classmethod
    def parse(cls, fields: Any) -> Verdict:
        if not isinstance(fields, Mapping) or not isinstance(fields.get("ok"), bool):
            raise ValueError("[check] needs ok = true or ok = false")
        check_fields(fields, ("ok", "found"))
        return cls(fields["ok"], "\n".join(texts(fields.get("found", ()), "found")))

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        return self.ok


def refuse_unproved(check: Any, assumed: Sequence[str]) -> None:
    rows = [("assumed", guess) for guess in assumed]
    if check is not None and not check.ok:
        failure = [("check", line.strip()) for line in str(check).splitlines()]
        raise RuleError(
            "the rules failed their check. Mend the model or the pairs, and draft them again. "
            f"To take them as they are, {ACCEPT}",
            screenful([*failure, *rows], "rules.check and rules.assumed"),
        )
    if assumed:
        raise RuleError(
            f"the rules rest on {counted(len(assumed), 'assumption')}. Settle each by drafting again, from traces or "
            f"with pairs= or rules=. If you have read them and all hold, {ACCEPT}",
            screenful(rows, "rules.assumed"),
        )


def remarks(check: Any, assumed: Sequence[str]) -> list[str]:
    """What a report says of rules that were used without proof."""
    lines = [f"assumed: {guess}" for guess in assumed]
    if check is not None and not check.ok:
        lines.append("these rules failed their check")
    return lines
