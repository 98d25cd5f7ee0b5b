"""The buffers of DeepEP's second API."""
