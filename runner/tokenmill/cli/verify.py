from tokenmill.cli.arguments import OutFolder
from tokenmill.errors import JobFailed

_PROBLEMS_SHOWN = 20


def verify(out: OutFolder) -> None:
    """Prove that every row and sample is there once, and that every part is whole."""
    from tokenmill.stats.wording import counted, size
    from tokenmill.store.folder import OutputFolder
    from tokenmill.store.verify import verify_output

    verdict = verify_output(OutputFolder(out))
    survey, problems = verdict.survey, verdict.problems
    if problems:
        lines = [
            f"{out} has {counted(len(problems), 'problem')}:",
            *(f"  {each}" for each in problems[-_PROBLEMS_SHOWN:]),
        ]
        if not survey.is_complete:
            lines.append(
                f"{'Delete the damaged parts, then run' if survey.faults else 'Run'} the job again to get the rest"
            )
        raise JobFailed("\n".join(lines))
    tally = survey.tally
    print(
        f"Verified: {counted(tally.rows, 'row')} ({counted(tally.samples, 'sample')}, {counted(tally.error_rows, 'error row')}), "
        f"each once, in {counted(len(survey.sound), 'part')} of {size(survey.file_bytes)} in all."
    )
