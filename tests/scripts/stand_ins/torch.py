"""A test double for torch on a machine with four GPUs, with only what pinning uses."""

import sys
import types

sys.modules["kps.frontends.torch.everywhere"] = types.ModuleType("hooks that need the real torch")


class _Cuda:
    def __init__(self):
        self._is_initialized, self._current, self.allocated = False, 0, [0] * 4

    def is_available(self):
        return True

    def device_count(self):
        return len(self.allocated)

    def is_initialized(self):
        return self._is_initialized

    def current_device(self):
        self._is_initialized = True
        return self._current

    def get_device_name(self):
        return f"GPU {self.current_device()}"

    def set_device(self, index):
        self._is_initialized, self._current = True, index

    def memory_allocated(self, index):
        return self.allocated[index]


cuda = _Cuda()
