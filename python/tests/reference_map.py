"""What a dispatch by a routing map, and its combine, must return. The values are small integers, so sums are exact."""

import torch
from reference import BF16


class MapBatch:
    """The tokens of every rank. Token 1 has `widest` experts, token 2 has none, and the others have up to four."""

    def __init__(self, tokens, experts=16, widest=4, hidden=256, seed=0):
        random = torch.Generator().manual_seed(seed)
        self.tokens, self.experts, self.local, everyone = tokens, experts, experts // len(tokens), sum(tokens)
        self.x = torch.randint(-1, 2, (everyone, hidden), generator=random).to(BF16)
        # Experts that are not chosen have weights too.
        self.probs = torch.randint(1, 3, (everyone, experts), generator=random).float()
        sizes = torch.randint(1, 5, (everyone, 1), generator=random)
        sizes[1], sizes[2] = widest, 0
        self.map = torch.rand(everyone, experts, generator=random).argsort(dim=1) < sizes

    def part(self, whole, rank, device="cpu"):
        return whole.split(self.tokens)[rank].to(device, copy=True)

    def ids(self):
        """Returns each token's experts in no particular order, and -1 for none."""
        chosen, ids = self.map.flip(1).float().topk(int(self.map.sum(1).max()))
        return torch.where(chosen > 0, self.experts - 1 - ids, -1)

    def layout(self, rank, align, room):
        """Returns each row's token or -1 for padding, each row's expert, and whether rows are dropped."""
        tokens, experts = [], []
        for expert in range(rank * self.local, (rank + 1) * self.local):
            chosen = self.map[:, expert].nonzero()[:, 0].tolist()
            chosen += [-1] * (-len(chosen) % align)
            tokens, experts = tokens + chosen, experts + [expert] * len(chosen)
        tokens, experts = torch.tensor(tokens, dtype=torch.int64), torch.tensor(experts, dtype=torch.int64)
        return tokens[:room], experts[:room], room is not None and len(tokens) > room

    def kept(self, align, room):
        """Returns the map without the choices whose rows are dropped."""
        kept = torch.zeros_like(self.map)
        for rank in range(len(self.tokens)):
            tokens, experts, _ = self.layout(rank, align, room)
            kept[tokens[tokens >= 0], experts[tokens >= 0]] = True
        return kept


def rows_of(values, tokens):
    """Returns the values of each row's token, and zeros for padding."""
    return torch.cat([values, torch.zeros_like(values[:1])])[tokens]
