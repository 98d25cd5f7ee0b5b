"""The module in which version 2.1 of DeepEP keeps its first API."""

from deep_ep.buffer import Buffer

__all__ = ["Buffer"]
