"""Each group's errors as named numbers, for any logger."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torchmc._audit.comparing import Comparison
from torchmc._errors.tally import over_groups, over_outputs


def tag_part(name: str) -> str:
    """Percent-encode what would split a tag. ``urllib.parse.unquote`` gives the name back.

    >>> tag_part("over 60"), tag_part("top 10%"), tag_part("a/b"), tag_part("a%2Fb")
    ('over 60', 'top 10%', 'a%2Fb', 'a%252Fb')
    """
    return re.sub(r"[/\x00-\x1f]|%(?=[0-9a-fA-F]{2})", lambda m: f"%{ord(m[0]):02X}", name)


def group_tags(names: Sequence[str]) -> list[str]:
    return [f"group/{tag_part(name)}" for name in names]


def errors_of(result: Comparison) -> dict[str, dict[str, Tensor]]:
    """Each model's smECE, ECE and log loss: ``(..., G + 1)``, with the whole population last."""
    found = {}
    for model, audit in result.audits.items():
        ends = ((x, getattr(audit, x), getattr(audit.overall, x)) for x in ("smece", "ece"))
        errors = {name: torch.cat([own, overall[..., None]], -1) for name, own, overall in ends}
        errors["log_loss"] = result.log_loss[model]
        found[model] = {name: values.float().cpu() for name, values in errors.items()}
    return found


def scalars_of(errors: Mapping[str, Tensor], group_names: Sequence[str]) -> dict[str, float]:
    """Name each metric's ``(..., G + 1)`` values, and add the worst and the mean group.

    Of many outputs, a group gets its worst one's, and the mean is over all pairs.
    """
    scalars: dict[str, float] = {}
    tags = group_tags(group_names)
    for metric, values in errors.items():
        *groups, overall = (by_group := over_outputs(values)).tolist()
        named = {
            "max": over_groups(by_group, "max").item(),
            "mean": values[..., : max(values.shape[-1] - 1, 1)].nanmean().item(),
            "overall": overall,
            **dict(zip(tags, groups, strict=True)),
        }
        scalars |= {f"{metric}/{name}": value for name, value in named.items()}
    return scalars
