"""Says what this installation holds, and which library `import deep_ep` gives."""

import importlib.util

from shunter import _library

about = _library.control("about")
spec = importlib.util.find_spec("deep_ep")
print(f"Shunter {about['Version']}, built {'with' if about.get('Fabric') else 'without'} libfabric")
print(f"deep_ep: {spec.origin if spec else 'not importable'}")
