"""Beam search, choosing as transformers does with `early_stopping=False`."""

from typing import cast

import numpy as np

from tokenmill.executors.builtin.decoding.draws import Drawn
from tokenmill.executors.builtin.decoding.stops import Stops
from tokenmill.executors.builtin.scheduling.rows import Row, Sequence
from tokenmill.executors.builtin.scheduling.slots import Slots
from tokenmill.job.sampling import Sampling


def num_candidates(sampling: Sampling, stops: Stops) -> int:
    """Enough for a full set of beams to go on, even if each of them could also end with every stop id."""
    return max(2, 1 + len(stops.stop_ids(sampling))) * sampling.beam_width


def advance_beams(row: Row, drawn: Drawn, slots: Slots, stops: Stops) -> bool:
    """Extend the beams, whose candidates `drawn` holds in order, and return whether the search goes on."""
    sampling, beams = row.request.sampling, row.sequences
    beam_slots = np.array([cast(int, beam.slot) for beam in beams])
    length = int(slots.num_generated[beam_slots[0]]) + 1
    penalty = length**sampling.length_penalty
    totals = np.array([beam.rank_score for beam in beams], np.float32)[:, None] + drawn.rank_scores

    survivors: list[tuple[int, int, float, bytearray]] = []
    for rank, flat in enumerate(np.argsort(-totals, axis=None, kind="stable")[: num_candidates(sampling, stops)]):
        parent, candidate = divmod(int(flat), totals.shape[1])
        token, total = int(drawn.tokens[parent, candidate]), float(totals[parent, candidate])
        if len(survivors) == len(beams) or not np.isfinite(total):
            break
        scores = beams[parent].scores + drawn.logprobs[parent, candidate].tobytes() + drawn.top[parent].tobytes()
        if stops.may_stop[token] or length == row.request.max_tokens:
            tokens = np.append(slots.generated(beam_slots[parent]), np.int32(token))
            reason = "stop" if stops.ends(sampling, tokens) else "length" if length == row.request.max_tokens else None
            if reason is not None:
                if rank < len(beams):
                    ended = Sequence(
                        row, tokens=tokens, scores=scores, rank_score=total / penalty, finish_reason=reason
                    )
                    row.finished.append(ended)
                continue
        survivors.append((parent, token, total, scores))

    row.finished = sorted(row.finished, key=lambda beam: -beam.rank_score)[: len(beams)]
    if not survivors or (len(row.finished) == len(beams) and survivors[0][2] / penalty <= row.finished[-1].rank_score):
        return False

    # A beam's first child keeps its slot. The others take the slots of beams that have no child.
    childless = list(set(range(len(beams))) - {parent for parent, *_ in survivors})
    tokens, taken = np.zeros(len(beams), np.int32), set()
    for beam in beams:
        beam.rank_score = -np.inf
    for parent, token, total, scores in survivors:
        place = childless.pop() if parent in taken else parent
        taken.add(parent)
        if place != parent:
            slots.fork(beam_slots[parent], beam_slots[place])
        tokens[place], beams[place].rank_score, beams[place].scores = token, total, scores
    slots.add_token(beam_slots, tokens)
    return True
