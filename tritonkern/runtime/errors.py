"""The errors that users may want to tell apart. Bad input is always a ValueError or a TypeError."""


class ModelFileError(ValueError):
    """A model file is missing, damaged or inconsistent."""


class UnsupportedError(ValueError):
    """A valid input needs a feature that tritonkern does not have. The message names it."""


class TooLargeError(ValueError):
    """A model or prompt does not fit the device or the context. The message gives the sizes."""


class DeviceError(RuntimeError):
    """A GPU is wanted or present, but cannot be used. The message gives the fix."""


class NotFiniteError(RuntimeError):
    """A model's logits hold NaN or an infinity, so its file is damaged or the device computes wrongly."""
