"""What limited a job, in plain words."""

from collections.abc import Iterator
from statistics import median

from tokenmill.report.format import counted, duration, number, percent
from tokenmill.stats.schema import Stats

_NOTABLE_SHARE = 0.05


def findings(stats: Stats) -> list[str]:
    return [*about_results(stats), *_about_speed(stats)]


def about_results(stats: Stats) -> Iterator[str]:
    if stats["random_weights"]:
        yield "The weights were random: the timings count, and the answers mean nothing."
    if missing := stats["total_rows"] - stats["rows"]:
        yield f"The job is not finished: {counted(missing, 'row')} of {number(stats['total_rows'])} still to run."
    if stats["error_rows"]:
        causes = ", ".join(f"{code}: {number(cause['rows'])}" for code, cause in stats["errors"].items())
        yield f"{counted(stats['error_rows'], 'row')} failed ({causes})."
    if stats["truncated_rows"]:
        yield f"{counted(stats['truncated_rows'], 'prompt')} had to be truncated to fit the model."
    if dropped := stats["dropped_rows"]:
        yield f"The rollout dropped {counted(dropped, 'row')} ({percent(dropped / stats['rows'])})."
    answers = stats["samples"] - stats["finish_reasons"].get("error", 0) - dropped
    if (cut_off := stats["finish_reasons"].get("length", 0)) and stats["output_tokens"]:
        yield f"{percent(cut_off / answers)} of answers hit max_tokens or the end of the context."
        if stats["constrained"]:
            yield (
                f"{counted(cut_off, 'answer')} had no room to finish. Any of them that has a constraint may break it, "
                "as JSON that does not parse. Keep those whose finish_reason is stop, or raise max_tokens."
            )
    if (identical := stats["identical_answers"]) and identical["repeats"] > _NOTABLE_SHARE * identical["answers"]:
        among = "answers" if identical["answers"] == answers else f"the first {number(identical['answers'])} answers"
        yield f"{percent(identical['repeats'] / identical['answers'])} of {among} are identical to another."


def _about_speed(stats: Stats) -> Iterator[str]:
    wall, generation = stats["wall_seconds"], stats["generation_seconds"]
    if stats["engine_failures"]:
        yield f"Engines failed {counted(stats['engine_failures'], 'time')}. The logs say why."
    if (repeated := stats["repeated_tokens"]) and repeated > _NOTABLE_SHARE * stats["output_tokens"]:
        yield f"{counted(repeated, 'token')} went to rows that a failure or a stop cut short."
    if (startup := stats["startup_seconds"]) and wall and startup > 0.25 * wall:
        yield f"Starting and loading the model took {percent(startup / wall)} of the time ({duration(startup)})."
    if (idle := stats["idle_tail_seconds"]) and generation and idle > _NOTABLE_SHARE * generation:
        yield f"At the end, replicas waited {duration(idle)} on average for the last one to finish."
    if preemptions := stats["counters"].get("preemptions"):
        yield (
            f"The KV cache filled up, and sequences were preempted {counted(preemptions, 'time')}. "
            "More GPU memory, engine.kv_dtype: fp8 or a lower engine.max_batch_size would save that work."
        )
    if drafted := stats["counters"].get("draft_tokens"):
        accepted = stats["counters"].get("accepted_draft_tokens", 0)
        yield f"Speculation drafted {counted(drafted, 'token')}, and {percent(accepted / drafted)} were accepted."
    reused = stats["reused_tokens"] or 0
    if reused > _NOTABLE_SHARE * stats["prompt_tokens"]:
        yield f"Shared prefixes saved {percent(reused / stats['prompt_tokens'])} of the prefill."
    if (prefill := stats["prompt_tokens"] - reused) > 4 * stats["output_tokens"] > 0 and not stats["scoring"]:
        ratio = number(round(prefill / stats["output_tokens"]))
        yield f"Reading prompts was most of the work: {ratio} prompt tokens were computed for each output token."
    for attempt in stats["attempts"][-1:]:
        rates = {each["replica"]: rate for each in attempt["replicas"] if (rate := each["output_tokens_per_second"])}
        if len(rates) > 1 and (share := min(rates.values()) / median(rates.values())) < 0.7:
            yield f"Replica {min(rates, key=rates.__getitem__)} ran at {percent(share)} of the typical replica's rate."
