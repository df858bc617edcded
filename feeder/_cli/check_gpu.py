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
    """Check that batches are copied to the GPU correctly.

    Run this command once on a new kind of GPU host. It copies test batches while the GPU computes,
    and compares every byte. It also measures how much of the copy overlaps with the computation. It
    needs no config.
    """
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
            ["Copy only, ms", f"{report.copy_seconds * 1000:.2f}"],
            ["Training step only, ms", f"{report.step_seconds * 1000:.2f}"],
            ["Training step with a copy, ms", f"{report.fed_step_seconds * 1000:.2f}"],
            ["Copy time hidden by the step", f"{report.hidden_share:.0%}"],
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
            'the graph with capture_error_mode="thread_local", or capture it before the first '
            "batch."
        )
    if report.hidden_share < _LOW_HIDDEN_SHARE:
        print_line(
            "Most of the copy did not overlap with the training step. If other programs are using "
            "this GPU, run the check again without them."
        )
