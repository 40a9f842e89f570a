"""With this folder on PYTHONPATH, the garbage collector skips the large libraries, as they load and at exit.

That is two fifths of a short script's time. The script's own objects are collected and finalised as usual.
"""

import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader

LIBRARIES = {
    *("torch", "torch._dynamo", "torch_xla", "deepspeed", "sklearn", "peft", "torchmetrics"),
    *("lightning", "pytorch_lightning", "transformers", "transformers.modeling_utils"),
}


class FreezingLoader(SourceFileLoader):
    is_loading = False

    def exec_module(self, module):
        if FreezingLoader.is_loading:
            return super().exec_module(module)
        collecting, FreezingLoader.is_loading = gc.isenabled(), True
        gc.disable()
        try:
            earlier = gc.get_objects()
            super().exec_module(module)
            gc.collect(0)  # The import leaves garbage that holds its callers' frames.
            gc.freeze()
            thaw(earlier)
        finally:
            FreezingLoader.is_loading = False
            if collecting:
                gc.enable()


def thaw(objects):
    """`gc.unfreeze` for these alone. An object that is tracked anew joins the youngest generation."""
    from ctypes import c_void_p, pythonapi
    from itertools import chain

    addresses = [c_void_p(id(one)) for one in objects if gc.is_tracked(one)]
    # One call that runs no byte code, so that no other thread meets an untracked object.
    list(chain(map(pythonapi.PyObject_GC_UnTrack, addresses), map(pythonapi.PyObject_GC_Track, addresses)))


class LibraryFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target) if name in LIBRARIES else None
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = FreezingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), LibraryFinder)
