"""The errors that end a command or a processing loop. A message names the cause and the remedy."""


class FatalError(Exception):
    """The command cannot continue: exit code 1."""


class UsageError(FatalError):
    """The command line or the settings are invalid: exit code 2."""


class ServiceUnavailableError(Exception):
    """A service is temporarily down. Nothing was consumed, so the call may be retried."""


class StateRestoreRequired(Exception):
    """The state in memory may be ahead of the committed state, and must be restored."""


class TaskMigratedError(StateRestoreRequired):
    """The group is rebalancing. Work in progress may still be committed."""


class ShutdownRequested(Exception):
    """The worker has been asked to stop."""


class CorruptStateError(FatalError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The state topic is damaged: {cause}. Restore the topic from a copy, or run "
            "`mfi reset` to start again with an empty window."
        )
