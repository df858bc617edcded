"""The entry point of `feeder` and `python -m feeder`."""

from feeder import _cli
from feeder._server.signals import watch_process


def main(arguments: list[str] | None = None) -> None:
    watch_process(exit_status=130)
    _cli.main(arguments)


if __name__ == "__main__":
    main()
