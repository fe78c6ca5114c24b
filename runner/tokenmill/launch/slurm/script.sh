# The rest is the same for every job: it runs one step at a time, and between steps the loop at the end asks Slurm
# what has become of the job. While a step runs, it looks only at files.
unset "${!SQUEUE_@}" # a user's default filters could hide this job

say() {
    echo "$(date '+%F %T') batch script: $*"
}

about_job() {
    squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --Format="$1:" 2>/dev/null
}

# Slurm has requeued the job. After a node failure, this script may be a survivor that nobody has told.
superseded() {
    local restarts
    restarts=$(about_job RestartCnt)
    ((${restarts:-0} > ${SLURM_RESTART_COUNT:-0}))
}

being_ended() {
    [[ -n $terminated || ! $(about_job State) =~ ^(RUNNING|SUSPENDED|SIGNALING|CONFIGURING|RESIZING|)$ ]]
}

preempted() {
    [[ $(about_job PreemptTime) == [0-9]* ]]
}

# Counted before each attempt, so that those that end with their node count too.
count_idle_attempts() {
    local parts_now parts_then
    parts_now=$(find "$parts" -name '*.parquet' -printf '%f %s\n' 2>/dev/null | sort | cksum)
    [[ -f $submission/progress ]] && read -r idle_attempts parts_then <"$submission/progress"
    if [[ $parts_now == "$parts_then" ]]; then ((idle_attempts += 1)); else idle_attempts=0; fi
    echo "$idle_attempts $parts_now" >"$submission/progress"
}

# A container has no srun, so its ranks ask for the steps of engines that span nodes: see cluster/step_request.py.
serve_step_requests() {
    local request
    for request in "$submission"/step-*; do
        [[ -e $request/wanted ]] && mkdir "$request/taken" 2>/dev/null || continue
        (
            mapfile -d '' settings <"$request/settings"
            mapfile -d '' options <"$request/options"
            mapfile -d '' words <"$request/command"
            rm "$request/settings"
            for setting in "${settings[@]}"; do export "${setting?}"; done
            unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
            srun --export=ALL "${options[@]}" "${container[@]}" "${words[@]}" &
            while [[ -e $request/wanted ]] && kill -0 $! 2>/dev/null; do sleep 0.2; done
            kill $! 2>/dev/null
            wait $!
            { echo $? >"$request/draft" && mv "$request/draft" "$request/status"; } 2>/dev/null
        ) &
    done
}

# Start the ranks, and watch them until they end, freeze, or take too long to drain.
run_step() {
    local beat='' latest_beat lingering=$((exit_seconds * 2))
    local patience=$((load_seconds * 2)) # in turns of the loop, not by the clock, which runs on in a suspended job
    rm -f "$status_file" "$stop_flag" "$heartbeat"
    # Each attempt writes the manifest. A tie counts as begun: some file systems keep only whole seconds.
    [[ -e $submission/began && ! $submission/began -nt $manifest ]] && first_options=()
    [[ -e $submission/began ]] || touch "$submission/began"
    srun --export=ALL "${step_options[@]}" "${container[@]}" "${run[@]}" "${first_options[@]}" &
    step=$!
    while kill -0 $step 2>/dev/null; do
        [[ -n $terminated ]] && return
        serve_step_requests
        latest_beat=$({ stat --format=%y - <"$heartbeat"; } 2>/dev/null) # opening it sees through NFS's cache
        [[ $latest_beat != "$beat" ]] && beat=$latest_beat patience=$((frozen_seconds * 2))
        if [[ -n $drain_began ]]; then
            touch "$stop_flag"
            ((SECONDS > drain_began + drain_seconds * 3 / 4)) && say "the ranks did not stop in time" && break
        fi
        # A launcher can wait for ever for a host that was cut off, although the other ranks have finished the job.
        if [[ -s $status_file ]]; then
            ((lingering-- == 0)) && say "the ranks are done, but srun has not exited" && break
        else
            ((patience-- == 0)) && say "rank 0 is frozen" && break
        fi
        sleep 0.5
    done
    kill $step 2>/dev/null
    for _ in {1..100}; do kill -0 $step 2>/dev/null && sleep 0.2; done
    rm -rf "$submission"/step-*
}

# The arguments are the reason and, if the job is to wait, for how many seconds.
go_on_later() {
    say "$1: the job goes on in a new allocation${2:+, in $2 s or more}"
    rm -f "$stop_flag"
    if [[ $may_requeue == yes ]] && scontrol requeue "$SLURM_JOB_ID"; then
        [[ -n $2 ]] && (trap '' TERM && scontrol update "JobId=$SLURM_JOB_ID" "StartTime=now+$2")
        leave 75
    fi
    local successor previous=$SLURM_JOB_ID
    successor=$(
        for name in "${!SLURM@}"; do [[ $name =~ ^SLURM_CONF ]] || unset "$name"; done
        sbatch --parsable ${2:+"--begin=now+$2"} --dependency="afterany:$previous" "$script"
    ) || { say "could not submit the successor: run tokenmill submit again" && leave 1; }
    echo "${successor%%;*}" >"$job_id_file"
    say "submitted job $successor"
    leave 75
}

# Slurm kills whatever outlives this script, so when it ends the job, ranks that are still committing get their time.
leave() {
    while [[ -n $terminated && -n $step ]] && kill -0 "$step" 2>/dev/null; do sleep 0.2; done
    exit "$1"
}

step='' idle_attempts=0 attempts_here=0
while true; do
    superseded && leave 75
    if [[ -n $step && $(cat "$status_file" 2>/dev/null) =~ ^[0-3]$ ]]; then
        leave "${BASH_REMATCH[0]}"
    elif preempted; then
        go_on_later "preempted"
    elif being_ended; then
        [[ $(about_job Reason) == TimeLimit ]] && go_on_later "out of time"
        say "cancelled"
        leave 75
    elif [[ -n $drain_began || (-n $step && -e $stop_flag) ]]; then
        go_on_later "drained"
    elif [[ -n $step && $(cat "$status_file" 2>/dev/null) == outage ]]; then
        go_on_later "storage does not answer" $((stall_seconds << (idle_attempts < 4 ? idle_attempts : 4)))
    elif ((attempts_here >= 3 && idle_attempts >= 2)); then
        go_on_later "the ranks keep being lost on these nodes"
    fi

    count_idle_attempts
    if ((idle_attempts >= max_idle_attempts)); then
        say "$idle_attempts attempts in a row committed nothing: giving up"
        leave 1
    fi
    ((attempts_here++)) && say "a rank was lost: starting the step again"
    run_step
done
