"""One tensor of a trace, with what is needed to line it up with the tokens."""

from typing import NamedTuple

from torch import Tensor

from .source import Side

TOKEN_TENSORS = ("token_ids", "mask", "encoder_token_ids", "encoder_mask")


def label_of(member: str, name: str | None, layer: int | None, part: str | None = None) -> str:
    """A tensor's name in a trace's file and in a harvest's shards."""
    return "/".join(str(one) for one in (member, name, layer, part) if one is not None)


class Entry(NamedTuple):
    member: str
    name: str | None  # under `captured`: the module path or the named point
    layer: int | None
    tensor: Tensor
    positions: Tensor | None  # [batch, tokens], with -1 for no token; or none if the tensor does not follow the tokens
    token_axis: int  # counting the batch axis
    side: Side | None
    key_side: Side | None  # whose tokens the last axis follows, if any
    heads: tuple[int, ...] | None
    depth: int | None = None  # how many layers the model has of it
    part: str | None = None  # if `reduce` gave several tensors

    @property
    def label(self) -> str:
        return label_of(self.member, self.name, self.layer, self.part)

    def row(self, index: int, masks: dict[str, Tensor | None]) -> "Entry":
        """Without the batch axis and the padding. `masks` are that row's."""
        mask, key_mask = masks.get(self.side or ""), masks.get(self.key_side or "")
        tensor = self.tensor[index]
        if self.positions is None or mask is None:
            return self._replace(tensor=tensor)
        mask = mask.to(tensor.device)
        real = mask[self.positions[index]] & (self.positions[index] >= 0)
        tensor = tensor.index_select(self.token_axis - 1, real.nonzero()[:, 0])
        if key_mask is not None:
            tensor = tensor[..., key_mask.to(tensor.device)]
        return self._replace(tensor=tensor, positions=(mask.cumsum(0) - 1)[self.positions[index][real]])
