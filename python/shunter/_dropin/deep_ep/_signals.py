"""The keywords with which a low-latency combine starts before the matrix product that makes its rows has ended."""

from typing import Any

import torch

from deep_ep._runtime import reject_keywords
from shunter import _checks
from shunter._abi import Arguments
from shunter._errors import ShunterError

# DeepEP's form for Blackwell has a signal for each expert, and that for Hopper one for each block of rows.
_BY_EXPERT = "src_signals", "src_signal_expect_value"
_BY_BLOCK = "packed_recv_count", "comp_signal", "block_m", "threshold", "num_sms"
_SMS_BY_EXPERT, _SMS_BY_BLOCK, _BLOCK_ROWS = 32, 3, 64


def add_signals(call: Arguments, keywords: dict[str, Any], where: torch.device) -> torch.Tensor | None:
    """Makes a combine wait for the signals that its keywords give, and returns those."""
    others = dict(keywords)
    overlap = others.pop("overlap", False)
    reject_keywords(others, "", *_BY_EXPERT, *_BY_BLOCK)
    if not overlap:
        return None
    given = [name for name in ("src_signals", "comp_signal") if keywords.get(name) is not None]
    if len(given) != 1:
        raise ShunterError("overlap=True needs either src_signals or comp_signal")
    signals: torch.Tensor = keywords[given[0]]
    if not (isinstance(signals, torch.Tensor) and signals.dtype in (torch.int32, torch.uint32)):
        raise ShunterError(f"{given[0]} must be a tensor of torch.int32 or torch.uint32")
    _checks.tensor(given[0], signals, where, None, *signals.shape)
    value, sms = "src_signal_expect_value", _SMS_BY_EXPERT
    if given == ["comp_signal"]:
        # The plan knows each expert's rows, so packed_recv_count is not needed.
        value, sms = "threshold", _SMS_BY_BLOCK
        call.combine_signals_block_rows = _checks.count("block_m", keywords.get("block_m", _BLOCK_ROWS), 1)
    call.combine_signals_words = signals
    call.combine_signals_value = _checks.count(value, keywords.get(value, 0), 0)
    call.combine_signals_sms = _checks.count("num_sms", keywords.get("num_sms", sms), 1)
    if not signals.numel():
        raise ShunterError(f"{given[0]} is empty")
    return signals
