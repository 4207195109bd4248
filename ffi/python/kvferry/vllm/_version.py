"""Which releases of vLLM the connector works with."""

from importlib import metadata

from ._log import logger

OLDEST, NEWEST_TESTED = (0, 31), (0, 36)


def require_vllm() -> None:
    """Runs before vLLM is imported, because an older one would fail there with only the name of a missing class."""
    oldest = "{}.{}".format(*OLDEST)
    try:
        installed = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise ImportError(f"kvferry.vllm needs vLLM {oldest} or later, and none is installed") from None
    from packaging.version import Version

    version = Version(installed)
    # A build from a checkout without tags calls itself 0.1.dev.
    untagged = version.is_devrelease and version.release[:2] <= (0, 1)
    if version.release[:2] < OLDEST and not untagged:
        raise ImportError(f"kvferry.vllm needs vLLM {oldest} or later, but {installed} is installed; upgrade vLLM")
    if version.release[:2] > NEWEST_TESTED or untagged:
        logger.warning("kvferry is tested with vLLM %s to %d.%d, and this is %s", oldest, *NEWEST_TESTED, installed)
