from tokenmill.cli.arguments import OutFolder
from tokenmill.errors import JobFailed

_PROBLEMS_SHOWN = 20


def verify(out: OutFolder) -> None:
    """Prove that every row and sample is there once, and that every part is whole."""
    from tokenmill.report.format import counted
    from tokenmill.store.folder import OutputFolder
    from tokenmill.store.verify import verify_output

    scan, problems = verify_output(OutputFolder(out))
    if problems:
        lines = [f"{out} has {counted(len(problems), 'problem')}:"]
        lines += [f"  {problem}" for problem in problems[-_PROBLEMS_SHOWN:]]
        if scan.faults:
            lines.append("Run the job again to replace the rows of the damaged parts.")
        elif not scan.is_complete:
            lines.append("Run the job again to get the rest.")
        raise JobFailed("\n".join(lines))
    tally = scan.tally
    dropped = f" and {count:,} dropped" if (count := tally.finish_reasons.get("dropped")) else ""
    print(
        f"Verified: {counted(tally.rows, 'row')} and {counted(tally.samples, 'sample')}, each once, "
        f"in {counted(len(scan.sound), 'part')}; {counted(tally.error_rows, 'error row')}{dropped}."
    )
