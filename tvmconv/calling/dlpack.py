"""Views DLPack tensors as NumPy arrays, bfloat16 included."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

# The offset of the dtype's code in each kind of capsule. The versioned struct has 32 bytes before its DLTensor.
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_UINT_TYPE_CODE = 1

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Uint16Exporter:
    """Exports a bfloat16 tensor, which NumPy cannot import, as uint16. Its device and read-only flag are unchanged."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, /, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        name = _get_capsule_name(capsule)
        address = _get_capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name]
        ctypes.c_uint8.from_address(address).value = _UINT_TYPE_CODE
        return capsule


def import_tensor(tensor: Any, copy: bool | None = None) -> np.ndarray:
    """As `np.from_dlpack`. The array is writeable only if the producer declares that `tensor` is."""
    if str(getattr(tensor, "dtype", "")).endswith("bfloat16"):
        return np.from_dlpack(_Uint16Exporter(tensor), copy=copy).view(ml_dtypes.bfloat16)
    return np.from_dlpack(tensor, copy=copy)
