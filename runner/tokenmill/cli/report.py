from tokenmill.cli.arguments import OutFolder


def report(out: OutFolder) -> None:
    """Write OUT/report.html from what is committed now."""
    from tokenmill.report.findings import findings
    from tokenmill.report.finish import report_now
    from tokenmill.store.folder import OutputFolder

    folder = OutputFolder(out)
    print(*findings(report_now(folder)), f"Wrote {folder.report}", sep="\n")
