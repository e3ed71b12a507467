"""The two ways in which a command stream can fail to run."""

from tosaic.errors import BackendError, TosaicError


class NotModelled(TosaicError):
    """The stream uses an opcode, a register or a field value that the emulator does not know."""


class InvalidStream(BackendError):
    """The stream would fail on any NPU, as by reaching outside its memory."""

    def __init__(self, cause: str, fix: str = "compile the model again") -> None:
        super().__init__(cause, fix)
