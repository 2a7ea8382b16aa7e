"""The options of every `explain`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace

from headwise import ConfigError, LRPConfig
from headwise._internal.checks import check_bools, one_of
from headwise._internal.passes import ATTENTION_RULES
from headwise.ops import Rule
from headwise_models._heads.base import SCORES
from headwise_models._stages.edits import Edits, as_edit_list


@dataclass(frozen=True, kw_only=True)
class ExplainOptions:
    """Attributes:
    score: "centered" is the logit minus the mean logit, and "logit" the raw logit. By default it is centered where a
        softmax follows.
    attention: "attnlrp" or "cplrp".
    residual_gamma: above 0, residual sums follow the residual rule.
    gamma: above 0, the linear layers that read an image follow the gamma rule.
    recompute: keep only each block's input, and run the block again on the way back. It is done anyway if the
        activations would not fit in memory.
    attention_maps: also return every head's attention weights, which take L x L numbers each.
    read: stages, by name or glob pattern, whose activations and relevance to return too.
    edit: explain the run with these changes. `account.edits` is what they absorb.
    exact: run the rules with their denominators under this config, in place of their gradient form.
    rules: a `headwise.ops.Rule` in place of their own for some stages, by a role or a glob pattern of names.
    """

    score: str | None = None
    attention: str = "attnlrp"
    residual_gamma: float = 0.0
    gamma: float = 0.0
    recompute: bool = False
    attention_maps: bool = False
    read: str | Iterable[str] = ()
    edit: Edits = ()
    exact: LRPConfig | None = None
    rules: Mapping[str, Rule] | None = None

    def __post_init__(self) -> None:
        if self.score is not None:
            one_of("score", self.score, SCORES)
        one_of("attention", self.attention, ATTENTION_RULES)
        check_bools(recompute=self.recompute, attention_maps=self.attention_maps)
        checked = LRPConfig(gamma=self.gamma, residual_gamma=self.residual_gamma)
        read = list(self.read) if isinstance(self.read, Iterable) and not isinstance(self.read, str) else [self.read]
        plain = {"gamma": checked.gamma, "residual_gamma": checked.residual_gamma, "edit": as_edit_list(self.edit)}
        vars(self).update(plain, read=read)
        if self.exact is not None:
            if not isinstance(self.exact, LRPConfig):
                raise ConfigError(f"exact must be an LRPConfig, got {self.exact!r:.200}")
            if self.recompute or self.attention not in ("attnlrp", self.exact.attention):
                raise ConfigError("exact takes its attention rule from its own config, and does not go with recompute")
            if self.residual_gamma and self.exact.residual_gamma not in (0, self.residual_gamma):
                raise ConfigError("exact has another residual_gamma than the one that is given; give one")
        rules = {} if self.rules is None else self.rules
        if not isinstance(rules, Mapping) or not all(isinstance(k, str) and isinstance(rules[k], Rule) for k in rules):
            raise ConfigError(f'rules must map stages to rules, as {{"*.mlp.*": Gamma()}} does; got {rules!r:.200}')

    @property
    def config(self) -> LRPConfig:
        config = self.exact or LRPConfig(attention=self.attention)
        return replace(config, residual_gamma=self.residual_gamma or config.residual_gamma)


EXPLAIN_OPTIONS = tuple(member.name for member in fields(ExplainOptions))
# With the rules that serve for text, an image's map is mostly noise.
IMAGE_DEFAULTS = {"gamma": 0.25}
