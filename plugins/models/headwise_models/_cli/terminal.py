"""An explanation as coloured text."""

from headwise._cli.output import print_table, printable
from headwise_models._explanation import Explanation

_FOR, _AGAINST = (214, 96, 77), (67, 147, 195)  # red and blue stay apart under every common colour blindness
_MOST_ROWS = 12


def print_explanation(explanation: Explanation) -> None:
    from rich.console import Console
    from rich.text import Text

    pieces = _whole_characters(explanation)
    largest = max(abs(value) for _, _, value in pieces) or 1.0
    line = Text()
    for _, text, value in pieces:
        line.append(printable(text), _style(value / largest))
        line.append("\n" if "\n" in text else "")
    console = Console(soft_wrap=True)
    console.print(line.append(" -> ").append(printable(explanation.prediction), "bold"))
    console.print(Text(f"\n{_summary(explanation)}"))
    if console.color_system and not console.no_color:
        console.print(Text.assemble((" for ", _style(1)), " ", (" against ", _style(-1))))
    console.print()
    strongest = sorted(pieces, key=lambda piece: -abs(piece[2]))[:_MOST_ROWS]
    print_table(("position", "token", "relevance"), ((str(i), repr(text), f"{v:+.4f}") for i, text, v in strongest))
    if len(pieces) > _MOST_ROWS:
        console.print(Text(f"and {len(pieces) - _MOST_ROWS} weaker ones; --json lists them all"))


def _whole_characters(explanation: Explanation) -> list[tuple[int, str, float]]:
    """Position, text and relevance, with the tokens that share a character added up."""
    pieces: list[tuple[int, str, float]] = []
    for position, (text, value) in enumerate(zip(explanation.tokens, explanation.relevance.tolist(), strict=True)):
        if text or not pieces:
            pieces.append((position, text, value))
        else:
            pieces[-1] = (*pieces[-1][:2], pieces[-1][2] + value)
    return pieces


def _summary(e: Explanation) -> str:
    score = {"centered": "centered logit", "logit": "logit", "contrast": f"logit minus that of {e.contrast!r}"}
    role = "prediction" if e.target_id == e.prediction_id else "target"
    return f"{role} {e.target!r}: probability {e.probability:.1%}, {score[e.score_kind]} {e.score:.3f}"


def _style(strength: float) -> str:
    colour = _FOR if strength >= 0 else _AGAINST
    red, green, blue = (round(255 + (channel - 255) * abs(strength)) for channel in colour)
    return f"rgb(0,0,0) on rgb({red},{green},{blue})"
