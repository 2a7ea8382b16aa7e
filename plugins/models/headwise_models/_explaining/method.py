"""The options that say how a score is explained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import TypeAlias

from headwise import ConfigError, LRPConfig
from headwise.checks import one_of
from headwise.ops import Op, Role, Rule
from headwise.passes import ATTENTION_RULES, Observer, check_rule
from headwise_models._explaining.editor import Editor
from headwise_models._explaining.edits import Edits
from headwise_models._explaining.scores import SCORES
from headwise_models._networks.network import Network

Rules: TypeAlias = Mapping[str, Rule] | None


@dataclass(frozen=True)
class Method:
    """Those of `LanguageModel.explain`. `observers` see the run before anything else does.

    A model turns `edit` into an `Editor` once it knows the batch.
    """

    score: str = "centered"
    attention: str = "attnlrp"
    recompute: bool = False
    attention_maps: bool = False
    exact: LRPConfig | None = None
    rules: Rules = None
    observers: Sequence[Observer] = ()
    edit: Edits | Editor = ()

    def check(self, network: Network) -> "Method":
        one_of("score", self.score, SCORES)
        one_of("attention", self.attention, ATTENTION_RULES)
        if self.exact is not None:
            check_rule(network, self.exact)
        if self.exact is not None and (self.recompute or self.attention not in ("attnlrp", self.exact.attention)):
            raise ConfigError("exact takes its attention rule from its own config, and does not go with recompute")
        rules = {} if self.rules is None else self.rules
        if not isinstance(rules, Mapping) or not all(isinstance(k, str) and isinstance(rules[k], Rule) for k in rules):
            raise ConfigError(f'rules must map stages to rules, as {{"*.mlp.*": Gamma()}} does; got {rules!r:.200}')
        return self

    @property
    def config(self) -> LRPConfig:
        return LRPConfig(attention=self.attention) if self.exact is None else self.exact


class RuleChoice(Observer):
    """A stage gets the first rule that fits its op, and whose key is its role or a glob pattern for its name."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self._rules, self._idle, self._stages = rules, dict.fromkeys(rules), list[str]()

    def rule(self, stage: str, role: Role, op: Op) -> Rule | None:
        self._stages.append(stage)
        for key, rule in self._rules.items():
            if (role is key if isinstance(key, Role) else fnmatchcase(stage, key)) and rule.fits(op):
                self._idle.pop(key, None)
                return rule
        return None

    def check_all_used(self) -> None:
        for key in self._idle:
            near = ", ".join(get_close_matches(key, dict.fromkeys(self._stages), cutoff=0))
            raise ConfigError(
                f"rules[{key!r}] applies nowhere: no stage that it names has an op that {self._rules[key]!r} fits, "
                f"or an earlier rule took them all; the nearest names are {near}"
            )
