"""What a part of the soak found."""

from dataclasses import dataclass, field


@dataclass
class Outcome:
    figures: dict[str, object]
    checks: dict[str, bool]  # these hold on any machine, so the tests assert them too
    timed: dict[str, bool] = field(default_factory=dict)  # these need a quiet one

    @property
    def failed(self) -> list[str]:
        return [claim for claim, holds in self.checks.items() if not holds]
