"""`feeder check-gpu` verifies the copy of batches to this host's GPU."""

from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from feeder._cli.terminal import print_line, print_table

if TYPE_CHECKING:
    from feeder._tools.transfer import TransferReport

_LOW_HIDDEN_SHARE = 0.5


def check_gpu(
    device: Annotated[str, Option(help="The GPU to check, such as `cuda:1`.")] = "cuda",
) -> None:
    """Verify that batches reach the GPU intact, and measure how much of the copy is hidden."""
    from feeder._tools import transfer

    gpu, description = transfer.find_gpu(device)
    print_line(f"Copying batches to {gpu} ({description}) while it computes.")
    report = transfer.verify_transfer(gpu, transfer.Workload())
    _print_report(report)
    if report.wrong_bytes or report.capture_error:
        raise Exit(1)


def _print_report(report: "TransferReport") -> None:
    print_line("")
    print_table(
        [
            ["Bytes checked", f"{report.checked_bytes:,}"],
            ["Wrong bytes", f"{report.wrong_bytes:,}"],
            ["A copy alone, ms", f"{report.copy_seconds * 1000:.2f}"],
            ["A step alone, ms", f"{report.step_seconds * 1000:.2f}"],
            ["A step with a batch, ms", f"{report.fed_step_seconds * 1000:.2f}"],
            ["Hidden share of the copy", f"{report.hidden_share:.0%}"],
        ]
    )
    print_line("")
    if report.wrong_bytes:
        print_line(
            f"FAILED: {report.wrong_batches} of {report.batches} batches had wrong bytes. Leave "
            "the Loader on the CPU, call `batch.to(device)`, and report this output as a bug."
        )
    else:
        print_line(f"All {report.batches} batches arrived intact.")
    if report.capture_error:
        print_line(
            f"FAILED: a copy broke the capture of a CUDA graph: {report.capture_error}. Capture "
            'with capture_error_mode="thread_local", or before the first batch.'
        )
    if report.hidden_share < _LOW_HIDDEN_SHARE:
        print_line("Little of the copy is hidden. If other programs use this GPU, try it alone.")
