"""The identity and the label of a row in a report."""

from dataclasses import dataclass, field, replace
from typing import Any

from convformer.registry import Kind, get_display_name, list_built_in_names, uses_attention

BASELINE_FIX = "none"
CONTROL_FIX = "identity"
_CHANGE_LABELS = {
    "fix.pooling=True": "pooling module only",
    "fix.window=none": "no Gaussian",
    "fix.window=unnormalised": "Eq. 4 as printed",
    "fix.projection=1": "1×1 projections",
}


def get_display_index(kind: Kind, name: str) -> int:
    """Return a component's index in table order. Plugins follow all built-in components."""
    return [*list_built_in_names(kind), name].index(name)


@dataclass(frozen=True)
class ModelVariant:
    """A backbone and a fix, with the settings that distinguish them within a study.

    Attributes:
        backbone: The backbone's name, or the display name of external masks or of an ensemble.
        fix: The fix's name.
        changes: The backbone's and the fix's non-default settings, each as `dotted.key=value`.
        protocol: The labels of the other distinguishing settings, such as `learning_rate=0.01`.
        is_external: Whether the scores are of given masks: another tool's or an ensemble's.
        member_count: The number of runs in an ensemble; 0 for any other row.
        alpha: The value of `fix.alpha`, if the fix has one. It does not affect equality.
        tags: The tags of the row's runs. They do not affect equality.
    """

    backbone: str
    fix: str
    changes: tuple[str, ...] = ()
    protocol: tuple[str, ...] = ()
    is_external: bool = False
    member_count: int = 0
    alpha: float | None = field(default=None, compare=False)
    tags: tuple[str, ...] = field(default=(), compare=False)

    @property
    def is_alpha_variant(self) -> bool:
        """Whether `fix.alpha` is the model's only non-default setting."""
        return [change.partition("=")[0] for change in self.changes] == ["fix.alpha"]

    @property
    def is_control(self) -> bool:
        """Whether the model has no attention, and so is outside the grid of backbones and fixes."""
        return not self.is_external and (
            self.fix == CONTROL_FIX or not uses_attention(self.backbone)
        )

    @property
    def default(self) -> "ModelVariant":
        """The same backbone and fix with their default settings, under the same protocol."""
        return replace(self, changes=(), tags=())

    @property
    def baseline(self) -> "ModelVariant":
        """The same backbone with `fix=none`; if that is this variant, the default backbone."""
        changes = tuple(change for change in self.changes if change.startswith("backbone."))
        baseline = replace(self, fix=BASELINE_FIX, changes=changes, alpha=None, tags=())
        return baseline.default if baseline == self else baseline

    @property
    def backbone_label(self) -> str:
        """The backbone's display name."""
        return self.backbone if self.is_external else get_display_name("backbone", self.backbone)

    @property
    def fix_label(self) -> str:
        """The fix's display name; empty for `fix=none`."""
        return get_display_name("fix", self.fix)

    @property
    def details(self) -> list[str]:
        """The labels of the distinguishing settings."""
        if self.is_external:
            count = self.member_count
            return [f"ensemble of {count}" if count > 1 else "single run" if count else "external"]
        change_labels = (
            _CHANGE_LABELS.get(change, change.partition(".")[2].replace("alpha=", "α="))
            for change in self.changes
        )
        return [*change_labels, *self.protocol]

    @property
    def label_suffix(self) -> str:
        """The details in parentheses and the tags in brackets, each after a space."""
        details, tags = ", ".join(self.details), ", ".join(self.tags)
        return (f" ({details})" if details else "") + (f" [{tags}]" if tags else "")

    @property
    def label(self) -> str:
        """The full display name, such as "SETR + ConvFormer (α=0.2) [final]"."""
        return " + ".join(filter(None, [self.backbone_label, self.fix_label])) + self.label_suffix

    @property
    def sort_key(self) -> tuple[Any, ...]:
        """The key that orders table rows: by backbone, fix and settings, external masks last."""
        return (
            self.is_external,
            not self.member_count,
            (get_display_index("backbone", self.backbone), self.backbone),
            (get_display_index("fix", self.fix), self.fix),
            list(map(_compute_setting_order, self.changes)),
            list(map(_compute_setting_order, self.protocol)),
        )


def _compute_setting_order(setting: str) -> tuple[str, float, str]:
    """Order `key=value` by key, and then by value, numerically if it is a number."""
    key, _, value = setting.partition("=")
    try:
        return key, float(value), value
    except ValueError:
        return key, float("inf"), value
